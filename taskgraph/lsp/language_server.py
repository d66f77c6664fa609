"""The handlers of the Language Server Protocol: diagnostics, completion, hover, definition and formatting."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.workspace import TextDocument

from taskgraph.diagnostics import Diagnostic, Source, SpecError
from taskgraph.graph.spec import build_spec
from taskgraph.lsp import completion
from taskgraph.lsp.outline import Outline
from taskgraph.lsp.table_columns import read_column_names
from taskgraph.syntax.formatter import format_spec
from taskgraph.syntax.parser import MAX_SPEC_CHARACTERS

_COMPLETION_KINDS = {
    "keyword": types.CompletionItemKind.Keyword,
    "option": types.CompletionItemKind.Property,
    "function": types.CompletionItemKind.Function,
    "value": types.CompletionItemKind.EnumMember,
    "node": types.CompletionItemKind.Variable,
    "column": types.CompletionItemKind.Field,
}
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}

server = LanguageServer("taskgraph", "1", text_document_sync_kind=types.TextDocumentSyncKind.Full)


class _Document:
    """An open spec. It converts between character offsets and client positions, which may count UTF-16 code units."""

    def __init__(self, uri: str) -> None:
        self._document: TextDocument = server.workspace.get_text_document(uri)
        self.path = Path(self._document.path)
        self.newline = "\r\n" if "\r\n" in self._document.source else "\n"
        self.source = Source(self.path.name, re.sub(r"\r\n?", "\n", self._document.source))
        self._lines = self.source.text.split("\n")

    def build_outline(self) -> Outline:
        return Outline(self.source.text[:MAX_SPEC_CHARACTERS])

    def to_offset(self, position: types.Position) -> int:
        """Convert `position` to an offset. One past the end of its line, or past the last line, is clamped."""
        line_index = min(position.line, len(self._lines) - 1)
        offset = sum(map(len, self._lines[:line_index])) + line_index
        code_unit_count = 0
        for char in self._lines[line_index]:
            code_unit_count += self._count_code_units(char)
            if code_unit_count > position.character:
                break
            offset += 1
        return offset

    def to_range(self, start: int, end: int) -> types.Range:
        return types.Range(self._to_position(start), self._to_position(end))

    def _to_position(self, offset: int) -> types.Position:
        text = self.source.text
        line_start = text.rfind("\n", 0, offset) + 1
        return types.Position(text.count("\n", 0, offset), self._count_code_units(text[line_start:offset]))

    def _count_code_units(self, text: str) -> int:
        return self._document.position_codec.client_num_units(text)


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _handle_open(params: types.DidOpenTextDocumentParams) -> None:
    _publish_diagnostics(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _handle_change(params: types.DidChangeTextDocumentParams) -> None:
    _publish_diagnostics(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _handle_close(params: types.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


def _publish_diagnostics(uri: str) -> None:
    """Compile the spec at `uri`, and send its errors, or else its warnings, to the client."""
    document = _Document(uri)
    diagnostics: Iterable[Diagnostic]
    try:
        diagnostics = build_spec(document.source, document.path.parent).warnings
    except SpecError as error:
        diagnostics = error.diagnostics
    client_diagnostics = [_convert_diagnostic(diagnostic, document) for diagnostic in diagnostics]
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, client_diagnostics))


def _convert_diagnostic(diagnostic: Diagnostic, document: _Document) -> types.Diagnostic:
    span = diagnostic.span
    return types.Diagnostic(
        range=document.to_range(span.start, span.end) if span else document.to_range(0, 0),
        message=f"{diagnostic.message}\nhint: {diagnostic.hint}",
        severity=_SEVERITIES[diagnostic.severity],
        source="taskgraph",
    )


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=['"', "("]))
def _handle_completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    document = _Document(params.text_document.uri)
    outline = document.build_outline()
    offset = document.to_offset(params.position)
    _, token = outline.find_token_at(offset)
    read_columns = partial(read_column_names, outline, document.path.parent)
    items = []
    for candidate in completion.list_completions(outline, offset, read_columns):
        documentation = _make_markdown(candidate.documentation)
        item = types.CompletionItem(candidate.name, kind=_COMPLETION_KINDS[candidate.kind], documentation=documentation)
        if candidate.kind == "column" and token is not None:
            # A column's name may contain spaces, so give the range to replace: all that is inside the quotes.
            start = (token.start_pos or 0) + 1
            end = (token.end_pos or 0) - 1 if token.type == "TEXT" else offset
            item.text_edit = types.TextEdit(document.to_range(start, end), candidate.name.replace('"', '\\"'))
        items.append(item)
    return items


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _handle_hover(params: types.HoverParams) -> types.Hover | None:
    document = _Document(params.text_document.uri)
    text = completion.get_hover_text(document.build_outline(), document.to_offset(params.position))
    return types.Hover(_make_markdown(text)) if text else None


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def _handle_definition(params: types.DefinitionParams) -> types.Location | None:
    document = _Document(params.text_document.uri)
    outline = document.build_outline()
    index, token = outline.find_token_at(document.to_offset(params.position))
    context = outline.contexts[index]
    if token is None or not completion.refers_to_declaration(context):
        return None
    definition = outline.find_definition(token, context)
    if definition is None:
        return None
    name_range = document.to_range(definition.name.start_pos or 0, definition.name.end_pos or 0)
    return types.Location(params.text_document.uri, name_range)


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def _handle_formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit]:
    document = _Document(params.text_document.uri)
    try:
        formatted_text = format_spec(document.source)
    except SpecError:  # the client already shows it as a diagnostic
        return []
    if formatted_text == document.source.text:
        return []
    document_range = document.to_range(0, len(document.source.text))
    return [types.TextEdit(document_range, formatted_text.replace("\n", document.newline))]


def _make_markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)
