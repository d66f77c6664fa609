"""Measures how good the default models are, on the suite's real tables. docs/quality.md holds the results.

peers   `base` and `flat` against the best of the suite's peers
labels  how many final labels a hierarchy is worth, on cebab
gates   frozen, ungated and each way to enforce a constraint
embed   what a pretrained text encoder adds (needs the `embed` extra)
rivals  time on one thread against Ludwig and RealMLP (set LUDWIG_PYTHON and REALMLP_PYTHON to their interpreters)
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from statistics import mean

import pandas as pd
from harness import (
    CASES,
    DATA,
    SUITE,
    copy_suite_spec,
    make_temporary_path,
    read_recorded_peer_results,
    read_result_tables,
    run_benchmarks,
    score_run,
    start_table,
    time_command,
    time_run,
)

GATE_VARIANTS = """
variant frozen { task middle { frozen = true } }
variant ungated { task middle { epsilon = inf } }
variant revert from gated { task middle { enforce = revert } }
"""
MIN_SKILL_GAIN = 0.005  # of ungated over frozen, below which the fraction that a gate keeps is noise
MIN_PEER_TIMEOUT = 480  # seconds
PEER_TIMEOUT_FACTOR = 11  # times taskgraph's seconds
TIMEOUT_EXIT_STATUS = 124  # of the `timeout` command


def benchmark_peers(cases: Sequence[str]) -> None:
    """Print the loss and skill of `base` and `flat` next to those recorded for the best peer."""
    peer_results = read_recorded_peer_results()
    print_row = start_table("Case", "Loss", "Best peer's loss", "Skill", "Best peer's skill", "Peer", "Skill of `flat`")
    skills = []
    for case in cases or CASES:
        peer = max((result for result in peer_results if result["case"] == case), key=lambda result: result["skill"])
        base, flat = (
            score_run(case, time_run(copy_suite_spec(case), "--variant", variant)[1], variant)
            for variant in ("base", "flat")
        )
        skills.append((base["skill"], peer["skill"], flat["skill"]))
        base_skill, peer_skill, flat_skill = (f"{skill:.3f}" for skill in skills[-1])
        print_row(case, f"{base['loss']:.4f}", f"{peer['loss']:.4f}", base_skill, peer_skill, peer["peer"], flat_skill)
    base_skill, peer_skill, flat_skill = (f"{mean(column):.4f}" for column in zip(*skills, strict=True))
    print_row("Mean", "", "", base_skill, peer_skill, "", flat_skill)


def benchmark_label_counts(cases: Sequence[str]) -> None:
    """Print losses on cebab_scarce's test rows, with increasing fractions of cebab's ratings.

    taskgraph and the peers draw their labelled groups separately.
    """
    scarce, full = (
        pd.read_csv(DATA / f"{name}.csv.gz", dtype=str, keep_default_na=False) for name in ("cebab_scarce", "cebab")
    )
    full["part"] = scarce["part"]
    is_rated = (scarce["part"] == "train") & (full["rating"] != "")
    shuffled_groups = full["original_id"][is_rated].drop_duplicates().sample(frac=1, random_state=0)
    scarce_fraction = (scarce["rating"][is_rated] != "").mean()
    fractions = {multiple: round(multiple * scarce_fraction, 4) for multiple in (1, 2, 4, 8)}
    sweep = f"task rating {{ labelled = sweep({', '.join(map(str, fractions.values()))}) }}"
    spec = copy_suite_spec("cebab_scarce", f"\nvariant few {{ {sweep} }}\nvariant few_flat from flat {{ {sweep} }}\n")
    full_path = make_temporary_path("cebab.csv")
    full.to_csv(full_path, index=False)
    _, run_directory = time_run(spec, "--data", full_path, "--variant", "few", "--variant", "few_flat")

    peer_directory = make_temporary_path()
    peer_directory.mkdir()
    peer_command = "env", f"SUITE_DATA={peer_directory}", sys.executable, SUITE / "peers.py"
    print_row = start_table("Ratings", "Hierarchy", "`flat`", "Tuned linear", "LightGBM")
    for multiple, fraction in fractions.items():
        is_masked = is_rated & ~full["original_id"].isin(shuffled_groups[: round(fraction * len(shuffled_groups))])
        masked = full.assign(rating=full["rating"].mask(is_masked, ""))
        masked.to_csv(peer_directory / "cebab_scarce.csv.gz", index=False)
        results = [score_run("cebab_scarce", run_directory, f"{name}[{fraction}]") for name in ("few", "few_flat")]
        for peer in "linear", "lightgbm":
            results.append(json.loads(time_command(*peer_command, peer, "cebab_scarce", thread_count=1).output))
        print_row(f"{multiple} × 505", *(f"{result['loss']:.3f}" for result in results))


def benchmark_gates(cases: Sequence[str]) -> None:
    """Print the goal's skill, the constrained tasks' loss and the accepted steps for each kind of enforcement."""
    print_row = start_table(
        *("Case", "Frozen", "Ungated", "`revert`", "`spare`", "Gain kept"),
        *("Constrained loss: ungated", "`revert`", "`spare`"),
        *("Accepted: `revert`", "`spare`"),
    )
    variants = "frozen", "ungated", "revert", "gated"
    variant_options = [f"--variant={name}" for name in variants]
    for case in cases or CASES:
        spec = copy_suite_spec(case, GATE_VARIANTS)
        _, run_directory = time_run(spec, *variant_options, "--set", "train.members=2")
        goal_skills = [score_run(case, run_directory, name)["skill"] for name in variants]
        frozen_skill, ungated_skill, _, spare_skill = goal_skills
        gain = ungated_skill - frozen_skill
        gain_kept = f"{(spare_skill - frozen_skill) / gain:.0%}" if gain > MIN_SKILL_GAIN else "no gain"

        tables = {name: pd.DataFrame(rows) for name, rows in read_result_tables(run_directory).items()}
        task_skills = tables["tasks"].query("metric == 'skill'").pivot(index="task", columns="variant", values="value")
        losses = 1 - task_skills.loc[tables["constraints"]["task"].unique()]
        # A frozen task keeps its loss from pretraining.
        loss_ratios = [f"{(losses[name] / losses['frozen']).max():.2f}" for name in variants[1:]]
        acceptance_rates = tables["constraints"].groupby("variant")["accepted"].mean()
        accepted = [f"{acceptance_rates[name]:.0%}" for name in variants[2:]]
        print_row(case, *(f"{skill:.3f}" for skill in goal_skills), gain_kept, *loss_ratios, *accepted)


def benchmark_embeddings(cases: Sequence[str]) -> None:
    """Print the skill with `text` alone, and with `embed` on the same column too."""
    print_row = start_table("Case", "Skill with `text`", "With `embed` beside it")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    for case in cases or ("argquality", "open_deception", "pom", "cebab_scarce"):
        column = re.findall(r'input words = text\((".*")\)', copy_suite_spec(case).read_text())[0]
        variant = f'\nvariant embed {{ input words = text({column}), embed({column}, model = "{model}") }}\n'
        _, run_directory = time_run(copy_suite_spec(case, variant), "--variant", "base", "--variant", "embed")
        print_row(case, *(f"{score_run(case, run_directory, name)['skill']:.3f}" for name in ("base", "embed")))


def benchmark_peer_times(cases: Sequence[str]) -> None:
    """Print the time and loss of taskgraph next to those of Ludwig or RealMLP, which are stopped at a timeout."""
    print_row = start_table("Case", "Peer", "Its seconds", "Ours", "Ratio", "Its loss", "Ours")
    os.environ["HF_HUB_OFFLINE"] = "1"
    for case, peer in ("cardiotocography", "ludwig"), ("argquality", "realmlp"), ("census_income", "ludwig"):
        if cases and case not in cases:
            continue
        result, run_directory = time_run(copy_suite_spec(case), "--variant", "base", thread_count=1)
        python = os.environ.get(f"{peer.upper()}_PYTHON", sys.executable)
        timeout = max(MIN_PEER_TIMEOUT, round(PEER_TIMEOUT_FACTOR * result.seconds))
        try:
            peer_result = time_command("timeout", timeout, python, SUITE / "peers.py", peer, case, thread_count=1)
            peer_seconds = peer_result.seconds
            peer_loss = peer_result.parse_last_line()["loss"]
            prefix = ""
        except subprocess.CalledProcessError as error:
            if error.returncode != TIMEOUT_EXIT_STATUS:
                raise
            peer_seconds = timeout
            peer_loss = "unfinished"
            prefix = "over "
        times = f"{prefix}{peer_seconds:.0f}", f"{result.seconds:.1f}", f"{prefix}{peer_seconds / result.seconds:.1f}×"
        print_row(case, peer, *times, peer_loss, score_run(case, run_directory)["loss"])


PARTS = {
    "peers": benchmark_peers,
    "labels": benchmark_label_counts,
    "gates": benchmark_gates,
    "embed": benchmark_embeddings,
    "rivals": benchmark_peer_times,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, ("peers", "labels", "gates"))
