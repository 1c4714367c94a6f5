"""Send one attempt to a provider, and read its response.

This package knows nothing about the client's connection or the recovery policy. `attempt.UpstreamAttempt` is the only
way to send a request: retries, hedged attempts, summaries and probes all use it.
"""
