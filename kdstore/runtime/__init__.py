"""Services of the process and the operating system. Nothing here knows about indexes."""
