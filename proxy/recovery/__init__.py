"""Run one request: make attempts, ask the policy about each failure, and send the result to the client.

Start at `loop`. The other modules are its steps, and each takes the request's `RequestContext` as an argument.
"""
