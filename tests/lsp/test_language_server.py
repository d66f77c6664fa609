"""A real client talks to `taskgraph lsp` over its standard input and output."""

import asyncio
import sys

from lsprotocol import types
from pygls.lsp.client import LanguageClient

TIMEOUT_SECONDS = 120
# The emoji is two UTF-16 code units, and the line endings are CRLF.
TEXT = 'data "t.csv"\r\ninput  voice = "😀", "pi"\r\ntask y <- voice { label = "😀", epsilom = 1 }\r\n'


def make_range(line, start, end):
    return types.Range(types.Position(line, start), types.Position(line, end))


async def run_session(uri):
    client = LanguageClient("test", "1")
    published_diagnostics = asyncio.Queue()
    document = types.TextDocumentIdentifier(uri)

    @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    def receive_diagnostics(params):
        published_diagnostics.put_nowait(params.diagnostics)

    await client.start_io(sys.executable, "-m", "taskgraph", "lsp")
    try:
        await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
        opened_document = types.TextDocumentItem(uri, "taskgraph", 1, TEXT)
        client.text_document_did_open(types.DidOpenTextDocumentParams(opened_document))
        (error,) = await published_diagnostics.get()
        assert error.range == make_range(2, 32, 39)
        assert error.message == "unknown option `epsilom`\nhint: did you mean `epsilon`?"

        columns = await client.text_document_completion_async(types.CompletionParams(document, types.Position(1, 24)))
        expected_edits = [types.TextEdit(make_range(1, 22, 24), name) for name in ("mean pitch", "y")]
        assert [item.text_edit for item in columns] == expected_edits

        voice_position = types.Position(2, 12)
        hover = await client.text_document_hover_async(types.HoverParams(document, voice_position))
        assert 'voice = "😀"' in hover.contents.value
        definition = await client.text_document_definition_async(types.DefinitionParams(document, voice_position))
        assert definition.range == make_range(1, 7, 12)

        formatting_params = types.DocumentFormattingParams(document, types.FormattingOptions(2, True))
        (edit,) = await client.text_document_formatting_async(formatting_params)
        assert edit.new_text == TEXT.replace("  ", " ")
        assert edit.range.end == types.Position(3, 0)

        fixed_text = TEXT.replace(", epsilom = 1", "").replace('"😀", ', "")
        change = types.TextDocumentContentChangeWholeDocument(fixed_text)
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(2, uri), [change])
        )
        assert not await published_diagnostics.get()
    finally:
        await client.shutdown_async(None)
        client.exit(None)
        await client.stop()


def test_editing_session(tmp_path):
    (tmp_path / "t.csv").write_text("mean pitch,y\n1,a\n2,b\n")
    asyncio.run(asyncio.wait_for(run_session((tmp_path / "s.tg").as_uri()), TIMEOUT_SECONDS))
