"""The opserve service. Its interface is HTTP and the command line; no module here is public."""
