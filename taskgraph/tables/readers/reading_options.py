"""Reports the reading options that a file's format has no use for."""

from collections.abc import Collection

from taskgraph.tables.raw_table import ReadContext

DELIMITED_OPTIONS = ("separator", "quote", "short_rows", "header")
_FORMATS_BY_OPTION = {
    **dict.fromkeys(("separator", "quote", "short_rows"), "delimited text, such as CSV"),
    "header": "delimited text and workbooks",
    "sheet": "workbooks and archives",
    "codes": "SPSS, Stata and SAS files",
}


def warn_of_unused_options(file_name: str, supported_options: Collection[str], context: ReadContext) -> None:
    """Warn of each format-specific option that is set but is not among the `supported_options` of `file_name`.

    It is not an error, since a test file may have another format than the table. Rows to predict get no warning.
    """
    for option, formats in _FORMATS_BY_OPTION.items():
        is_set = option in context.options.model_fields_set and getattr(context.options, option)
        if is_set and option not in supported_options and not context.keeps_blank_rows:
            message = f"`{option}` has no effect on {file_name}"
            context.log.warn(message, context.options.get_span(option), f"it is for {formats}")
