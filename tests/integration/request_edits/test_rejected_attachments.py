"""These tests check that the rejection of one attachment leaves the other attachments in the request."""

import base64
import zlib

import pytest

from proxy.mock_provider import HttpError
from tests.support.harness import buffered_chat_only, each_api_once, expect_sdk_error
from tests.support.rejections import PNG_BASE64
from tests.support.sdk_clients import TASK_PROMPT

PAGE_LIMIT_MESSAGE = "A maximum of 100 PDF pages may be provided."
INVALID_PDF_MESSAGE = "The PDF specified was not valid."


def encode_base64(data):
    return base64.b64encode(data).decode()


def build_pdf(page_count, *, is_compressed=False):
    objects = b"<</Type /Page>>\n" * page_count
    if is_compressed:
        objects = b"<</Type /ObjStm>>\nstream\n" + zlib.compress(objects) + b"\nendstream\n"
    return encode_base64(b"%PDF-1.5\n" + objects + b"%%EOF")


def build_document(client, data, media_type="application/pdf"):
    url = f"data:{media_type};base64,{data}"
    documents_by_api = {
        "chat": {"type": "file", "file": {"file_data": url}},
        "responses": {"type": "input_file", "file_data": url},
        "messages": {"type": "document", "source": {"type": "base64", "media_type": media_type, "data": data}},
    }
    return documents_by_api[client.api]


def build_history(client, parts):
    """Return a history in which each of `parts` is the result of its own tool call."""
    history = [client.build_user_message(TASK_PROMPT)]
    for index, part in enumerate(parts):
        history += client.build_tool_exchange({f"call_{index}": [part]})
    return history


def build_document_history(client, documents):
    return build_history(client, [build_document(client, document) for document in documents])


def reject_data(harness, rejected_data, message):
    """Set and return a scenario that rejects each request that contains any of `rejected_data`."""

    def validate_request(request):
        is_invalid = any(data.encode() in request.raw_body for data in rejected_data)
        return HttpError(400, message) if is_invalid else None

    return harness.set_scenario(persistent_fault=validate_request)


def find_sent_data(scenario, all_data):
    return [data for data in all_data if data.encode() in scenario.requests[-1].raw_body]


@each_api_once
@pytest.mark.parametrize(
    ("rejected_pdf", "message"),
    [
        (build_pdf(120), PAGE_LIMIT_MESSAGE),
        (build_pdf(120, is_compressed=True), PAGE_LIMIT_MESSAGE),
        (encode_base64(b"<html>Not found</html>"), INVALID_PDF_MESSAGE),
        (encode_base64(b"%PDF-1.5 /Encrypt 5 0 R"), "The PDF specified is password protected."),
    ],
    ids=["long", "long_compressed", "invalid", "encrypted"],
)
async def test_only_defective_pdf_is_removed_on_first_retry(harness, start_proxy, rejected_pdf, message):
    scenario = reject_data(harness, [rejected_pdf], message)
    client = await start_proxy()
    documents = [build_pdf(2), rejected_pdf, build_pdf(3)]
    await client.send_request(build_document_history(client, documents))
    assert find_sent_data(scenario, documents) == [build_pdf(2), build_pdf(3)]
    assert len(scenario.requests) == 2


@buffered_chat_only
async def test_path_in_error_identifies_rejected_pdf(harness, start_proxy):
    documents = [build_pdf(page_count) for page_count in (1, 2, 3)]
    scenario = reject_data(harness, documents[:1], f"messages.3.content.0.pdf.source.data: {INVALID_PDF_MESSAGE}")
    client = await start_proxy()
    await client.send_request(build_document_history(client, documents))
    assert find_sent_data(scenario, documents) == documents[1:]
    assert len(scenario.requests) == 2


@each_api_once
async def test_wrong_guess_is_restored_and_next_turn_reuses_right_one(harness, start_proxy):
    documents = [build_pdf(page_count) for page_count in (1, 2, 3)]
    scenario = reject_data(harness, documents[1:2], INVALID_PDF_MESSAGE)
    client = await start_proxy()
    for expected_request_count in (3, 4):
        await client.send_request(build_document_history(client, documents))
        assert find_sent_data(scenario, documents) == [documents[0], documents[2]]
        assert len(scenario.requests) == expected_request_count


@buffered_chat_only
async def test_pdfs_rejected_on_different_turns_all_stay_removed(harness, start_proxy):
    documents = [build_pdf(120), build_pdf(2), build_pdf(130)]
    scenario = reject_data(harness, documents[::2], PAGE_LIMIT_MESSAGE)
    client = await start_proxy()
    for document_count in (2, 3, 3):
        await client.send_request(build_document_history(client, documents[:document_count]))
    assert find_sent_data(scenario, documents) == [build_pdf(2)]
    assert [request.was_accepted for request in scenario.requests] == [False, True, False, True, True]


@buffered_chat_only
async def test_invalid_pdf_in_unanswered_message_returns_error_without_retry(harness, start_proxy):
    invalid_pdf = encode_base64(b"<html>Not found</html>")
    scenario = reject_data(harness, [invalid_pdf], INVALID_PDF_MESSAGE)
    client = await start_proxy()
    history = build_document_history(client, [build_pdf(2)])
    history.append(client.build_user_message([build_document(client, invalid_pdf)]))
    await expect_sdk_error(client.send_request(history))
    assert len(scenario.requests) == 1


@buffered_chat_only
async def test_pdf_is_kept_when_document_of_another_type_is_unsupported(harness, start_proxy):
    csv_data = encode_base64(b"invoice,total\n1,20\n")
    scenario = reject_data(harness, [csv_data], "This model does not support files of type text/csv.")
    client = await start_proxy()
    parts = [build_document(client, csv_data, "text/csv"), build_document(client, build_pdf(2))]
    await client.send_request(build_history(client, parts))
    assert find_sent_data(scenario, [csv_data, build_pdf(2)]) == [build_pdf(2)]


@buffered_chat_only
async def test_png_is_kept_when_image_in_unnamed_format_is_unsupported(harness, start_proxy):
    bitmap_data = encode_base64(b"BM" + bytes(30))
    scenario = reject_data(harness, [bitmap_data], "This model does not support images in that format.")
    client = await start_proxy()
    parts = [client.build_image_part("image/bmp", bitmap_data), client.build_image_part("image/png", PNG_BASE64)]
    await client.send_request(build_history(client, parts))
    assert find_sent_data(scenario, [bitmap_data, PNG_BASE64]) == [PNG_BASE64]


@buffered_chat_only
async def test_only_largest_pdf_is_removed_when_size_error_reports_no_limit(harness, start_proxy):
    documents = [build_pdf(4000), build_pdf(3000)]
    scenario = reject_data(harness, documents[:1], "The file is too large.")
    client = await start_proxy()
    history = [*build_document_history(client, documents), client.build_assistant_message("I have read both.")]
    await client.send_request([*history, client.build_user_message("Compare them.")])
    assert find_sent_data(scenario, documents) == documents[1:]


@buffered_chat_only
async def test_size_limit_for_images_does_not_remove_pdf(harness, start_proxy):
    corrupt_image = encode_base64(bytes(40_000))
    scenario = reject_data(harness, [corrupt_image], "image exceeds the maximum: 53336 bytes > 30000 bytes")
    client = await start_proxy()
    parts = [build_document(client, build_pdf(3000)), client.build_image_part("image/png", corrupt_image)]
    history = [*build_history(client, parts), client.build_assistant_message("I have read both.")]
    await client.send_request([*history, client.build_user_message("Compare them.")])
    assert find_sent_data(scenario, [build_pdf(3000), corrupt_image]) == [build_pdf(3000)]
