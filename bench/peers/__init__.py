"""What runs in the peers' own environment. Nothing here may import opserve."""
