"""Whether the rows of a program stay apart, which is the only licence to batch its calls."""
