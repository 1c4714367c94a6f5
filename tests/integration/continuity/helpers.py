"""This module has the faults and functions that the tests of stored history share."""

from proxy.mock_provider import HttpError

# This many consecutive errors make one request fall back.
OUTAGE = (HttpError(503, "The service is unavailable."),) * 3


async def send_question(client, number, **body):
    return await client.send_request([client.build_user_message(f"question {number}")], **body)


def list_texts(request):
    """Return the text of each turn of the recorded `request`, except for the system prompt."""
    return [turn.text for turn in request.turns if turn.role != "system"]
