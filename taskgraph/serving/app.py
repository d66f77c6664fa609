"""The routes of `taskgraph serve`, their OpenAPI description, and the status code of each error."""

import json
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from taskgraph.diagnostics import MAX_MESSAGE_LENGTH, Diagnostic, LimitError, SpecError, make_limit_error
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.table_prediction import check_given, predict_parts
from taskgraph.serving.request_records import REQUEST_NAME, InvalidJsonError, RecordReader

WARNINGS_HEADER = "Taskgraph-Warnings"
# Proxies refuse long headers.
MAX_WARNING_COUNT = 3
MAX_WARNING_LENGTH = 200
_STATUS_CODES = {InvalidJsonError: 400, LimitError: 413}
_STATUS_DESCRIPTIONS = {
    400: "The body is not JSON.",
    413: "The body exceeds a limit.",
    422: "A record is not valid for the model.",
}


class ErrorDetail(BaseModel):
    """One error in a request."""

    message: str
    hint: str = Field(description="What to change.")


class ErrorResponse(BaseModel):
    """The errors for which a request was refused."""

    detail: list[ErrorDetail]


class _PredictionService:
    """Turns request bodies into responses, one at a time."""

    def __init__(
        self, ensemble: Ensemble, given: Sequence[str], accepted_columns: Sequence[str], max_rows: int
    ) -> None:
        check_given(ensemble, given)
        self.ensemble = ensemble
        self.given = given
        self.accepted_columns = accepted_columns
        self.reader = RecordReader(ensemble, given, max_rows)
        self._lock = threading.Lock()  # a prediction needs exclusive use of the CPU threads and the encoders

    def predict(
        self, records: Sequence[dict[str, Any]], accepted_columns: Sequence[str], warnings: list[Diagnostic]
    ) -> pa.Table:
        """Return the predictions for `records`, and append to `warnings`."""
        with self.reader.open_table(records) as table:
            parts = predict_parts(self.ensemble, [table], self.given, accepted_columns, warnings.extend)
            return pa.concat_tables(parts)

    def handle_request(self, body: bytes) -> Response:
        """Return the response to the JSON `body`, or raise `SpecError`."""
        warnings: list[Diagnostic] = []
        with self._lock:
            records = self.reader.parse(body)
            predictions = _to_records(self.predict(records, self.accepted_columns, warnings)) if records else []
        messages = [warning.message[:MAX_WARNING_LENGTH] for warning in warnings[:MAX_WARNING_COUNT]]
        headers = {WARNINGS_HEADER: json.dumps(messages)} if messages else {}
        return Response(to_json(predictions, inf_nan_mode="null"), 200, headers, "application/json")


def make_app(
    ensemble: Ensemble, given: Sequence[str], accepted_columns: Sequence[str], max_rows: int, max_megabytes: float
) -> FastAPI:
    """Return an app that predicts with `ensemble`, for requests of up to `max_rows` and `max_megabytes`.

    Records carry the true labels of the `given` tasks. Drift in `accepted_columns` causes only a warning.
    """
    service = _PredictionService(ensemble, given, accepted_columns, max_rows)
    example = service.predict(service.reader.example, ["*"], [])  # also builds the networks before the first request
    limits = f"A request may have {max_rows:,} records and {max_megabytes:g} MB. Write null for a blank."
    app = FastAPIOffline(title="taskgraph", version=ensemble.plan.name, description=limits, redoc_url=None)
    app.swagger_ui_parameters = {"validatorUrl": None, "defaultModelsExpandDepth": -1}
    request_body = {"required": True, **_describe_content(service.reader.schema, service.reader.example)}

    @app.post("/predict", openapi_extra={"requestBody": request_body}, responses=_describe_responses(example))
    async def predict(request: Request) -> Response:
        """Predict every task for each record."""
        try:
            return await run_in_threadpool(service.handle_request, await _read_body(request, max_megabytes))
        except SpecError as error:
            return _make_error_response(_STATUS_CODES.get(type(error), 422), error.diagnostics)
        except ClientDisconnect:
            return Response(status_code=400)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Respond even while a prediction is running."""
        return {"status": "ok"}

    return app


async def _read_body(request: Request, max_megabytes: float) -> bytes:
    """Read up to `max_megabytes` of `request`. Starlette's limit responds in plain text, without stating the limit."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_megabytes * 1e6:
            hint = "send the records in parts, or start the server with a higher --max-megabytes"
            raise make_limit_error(f"{REQUEST_NAME} is larger than the limit of {max_megabytes:g} MB", None, hint)
    return bytes(body)


def _make_error_response(status_code: int, diagnostics: Iterable[Diagnostic]) -> Response:
    details = [
        ErrorDetail(message=diagnostic.message[:MAX_MESSAGE_LENGTH], hint=diagnostic.hint[:MAX_MESSAGE_LENGTH])
        for diagnostic in diagnostics
    ]
    return Response(ErrorResponse(detail=details).model_dump_json(), status_code, media_type="application/json")


def _to_records(table: pa.Table) -> list[dict[str, Any]]:
    """Return the rows of `table`. A float32 gets the digits that `predict` writes, not those of its nearest double."""
    columns = [
        column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names).to_pylist()


def _describe_responses(example: pa.Table) -> dict[int | str, Any]:
    """Return the OpenAPI responses of /predict by status code, given the predictions for an `example` request."""
    properties: dict[str, Any] = {
        field.name: {"type": "number" if pa.types.is_floating(field.type) else "string"} for field in example.schema
    }
    properties["id"] = {"type": ["string", "integer"]}
    schema = {"type": "array", "items": {"type": "object", "properties": properties, "required": list(properties)}}
    header = {"description": "A JSON list of warnings, such as drifted cells.", "schema": {"type": "string"}}
    success = {"description": "A record for each one sent, in order.", "headers": {WARNINGS_HEADER: header}}
    responses: dict[int | str, Any] = {200: success | _describe_content(schema, _to_records(example))}
    for status_code, description in _STATUS_DESCRIPTIONS.items():
        responses[status_code] = {"description": description, "model": ErrorResponse}
    return responses


def _describe_content(schema: dict[str, Any], example: object) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, "example": example}}}
