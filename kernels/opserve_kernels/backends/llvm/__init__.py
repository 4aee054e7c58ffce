"""The default CPU back end: explicit vector code, compiled by LLVM for the host."""
