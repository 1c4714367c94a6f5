"""Send requests with seeded faults through one proxy, and check for wrong output, leaked secrets and memory growth."""
