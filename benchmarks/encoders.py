"""Compares fine-tuning with the suite's plain script, on one thread: python benchmarks/encoders.py [PART ...]

  ours      The suite's encoder specs, from an empty cache. It takes about 20 minutes.
  plain     The plain script, whole. It takes about 90 minutes.
  estimate  The plain script's time on text, extrapolated from its first steps. It takes three minutes.

The models are downloaded at their first use, which takes no CPU time.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from unittest.mock import patch

from harness import SUITE, make_temporary_path, run_benchmarks, score_run, start_table, time_command, time_run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {"cebab_split": MINILM, "cebab_scarce": MINILM, "wbcatt": "timm/resnet18.a1_in1k"}
RUNS = [*((case, "base") for case in (*MODELS, "emodb")), ("cebab_split", "gated")]
TIMED_STEP_COUNT = 45
TIMED_ROW_COUNT = 320  # that are predicted
PREDICTION_BATCH_SIZE = 64


def benchmark_taskgraph(cases: Sequence[str]) -> None:
    """Train each of `RUNS`, and print its scores and its cost."""
    print_row = start_table("Case", "Variant", "Log-loss", "Accuracy", "CPU seconds", "Peak MB")
    for case, variant in RUNS:
        os.environ["TASKGRAPH_CACHE"] = str(make_temporary_path())
        spec = SUITE / "specs/encoders" / f"{case}.tg"
        result, run_directory = time_run(spec, "--variant", variant, "--jobs", 1, thread_count=1)
        scores = score_run(case, run_directory, variant)
        costs = round(result.cpu_seconds), round(result.peak_megabytes)
        print_row(case, variant, f"{scores['loss']:.3f}", f"{scores['accuracy']:.1%}", *costs)


def benchmark_plain_script(cases: Sequence[str]) -> None:
    """Run the plain script on each of `MODELS`, and print its scores and its time."""
    print_row = start_table("Case", "Log-loss", "Accuracy", "CPU seconds")
    for case, model in MODELS.items():
        result = time_command(sys.executable, SUITE / "plain_finetune.py", case, model, thread_count=1)
        scores = json.loads(result.output)
        print_row(case, f"{scores['loss']:.3f}", f"{scores['accuracy']:.1%}", round(scores["cpu"]))


def estimate_plain_script(cases: Sequence[str]) -> None:
    """Extrapolate the time of the script's steps, and of its predictions after each epoch and on the test rows.

    Startup is left out.
    """
    sys.path.insert(0, str(SUITE))
    script = import_module("plain_finetune")
    script.torch.set_num_threads(1)
    print_row = start_table("Case", "Seconds a step", "Steps", "CPU seconds")
    for name in (name for name, model in MODELS.items() if model == MINILM):
        case = script.Case(name)
        train_rows, test_rows = next(case.folds())
        step_seconds, step_count = time_steps(script, case, train_rows, test_rows)
        encoder = script.AutoModel.from_pretrained(MINILM).eval()
        encode_rows = script.text_reader(case, MINILM)
        start = time.process_time()
        with script.torch.no_grad():
            for offset in range(0, TIMED_ROW_COUNT, PREDICTION_BATCH_SIZE):
                encode_rows(encoder, test_rows[8 * offset :][:PREDICTION_BATCH_SIZE])
        row_seconds = (time.process_time() - start) / TIMED_ROW_COUNT
        predicted_count = script.EPOCHS * len(script.labelled(case, train_rows, case.final)[1]) + len(test_rows)
        total_seconds = step_seconds * step_count + row_seconds * predicted_count
        print_row(name, f"{step_seconds:.2f}", step_count, round(total_seconds))


def time_steps(script, case, train_rows, test_rows) -> tuple[float, int]:
    """Return the mean CPU seconds of the steps of `script` after the first, and how many steps it plans."""
    end_times = []
    create_schedule = script.get_linear_schedule_with_warmup

    def create_timed_schedule(*arguments):
        schedule = create_schedule(*arguments)
        original_step = schedule.step

        def step() -> None:
            original_step()
            end_times.append(time.process_time())
            if len(end_times) > TIMED_STEP_COUNT:
                raise StopIteration

        schedule.step = step
        return schedule

    with (
        patch.object(script, "get_linear_schedule_with_warmup", side_effect=create_timed_schedule) as mock,
        suppress(StopIteration),
    ):
        script.fit_and_predict(case, train_rows, test_rows, MINILM, [*case.middle, case.final])
    return (end_times[-1] - end_times[0]) / TIMED_STEP_COUNT, mock.call_args.args[2]


PARTS = {"ours": benchmark_taskgraph, "plain": benchmark_plain_script, "estimate": estimate_plain_script}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, ["ours", "estimate"])
