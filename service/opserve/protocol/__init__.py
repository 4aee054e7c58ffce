"""What a front end and a worker both know: jobs, answers, ids, and the link between them."""
