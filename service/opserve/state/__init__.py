"""The files of the state folder, which front ends and workers both read and write."""
