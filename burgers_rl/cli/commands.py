"""One function per command. `burgers_rl.name` loads only what that command needs."""

import json
import os
import shutil
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from textwrap import fill
from typing import Any

import burgers_rl
from burgers_rl.api.evaluation import save_scores
from burgers_rl.base import files
from burgers_rl.base.errors import UserError
from burgers_rl.base.settings import pick
from burgers_rl.experiment.config import parse_assignment
from burgers_rl.reports import tables
from burgers_rl.task import named


def _assignments(args: Namespace, **options: Any) -> dict[str, Any]:
    """The keys of --set, and those that options stand for. None may be given in two ways."""
    keys: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    for key, value in map(parse_assignment, args.set):
        if keys.setdefault(key, value) != value:
            raise UserError(f"{key} is given twice, as {keys[key]!r} and as {value!r}")
    return keys


def _task(args: Namespace) -> dict[str, Any]:
    return {"config": args.config, "task": args.task, "overrides": _assignments(args)}


def _selection(args: Namespace) -> dict[str, Any]:
    names = ("data", "range", "transfer", "checkpoint", "device", "trust")
    return _task(args) | {name: getattr(args, name) for name in names}


def demo(args: Namespace) -> None:
    run = Path(args.run)
    burgers_rl.train(run, minutes=args.minutes, started=args.started)
    print(tables.summary(burgers_rl.evaluate(run, "zero", "ground-truth")))
    burgers_rl.render(run, out=run / "demo.gif", force=True)  # one of the run's own files
    print(f"A cost ratio of 1 is the best known. Watch {run / 'demo.gif'}")


def tasks(args: Namespace) -> None:
    print(tables.as_text([{"task": name, "": named.summary(name)} for name in named.NAMES]))


def keys(args: Namespace) -> None:
    rows = burgers_rl.keys(args.task, args.algo)
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    width = min(shutil.get_terminal_size().columns, 120)
    for section, members in groupby(rows, lambda row: row["section"]):
        print(f"# {section}")
        for row in members:
            value = "" if row["default"] is None else f" = {json.dumps(row['default'])}"
            lead, meaning = f"{row['key']}{value} ".ljust(30), row["meaning"].replace("`", "")
            print(fill(meaning, width, initial_indent=lead, subsequent_indent=" " * 30) or lead)
        print()


def info(args: Namespace) -> None:
    rows = burgers_rl.info(args.path)
    if args.json:
        print(json.dumps(rows, indent=2))
    elif len(rows) > 1:
        keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        print(tables.as_text([pick(row, keys) for row in rows]))
    else:
        print("\n".join(f"{k}: {tables.cell(v)}" for k, v in rows[0].items() if v is not None))


def generate(args: Namespace) -> None:
    burgers_rl.generate(args.out, args.count, args.seed, args.solve, args.force, **_task(args))
    print(f"wrote {args.count:,} cases to {args.out}")


def train(args: Namespace) -> None:
    flags = {name: getattr(args, name) for name in ("algo", "seed", "minutes", "steps", "device")}
    keys = _assignments(args, **flags, data_path=args.data, task=args.task)
    for key in keys.keys() & {"run", "config", "progress", "started", "trust"}:
        raise UserError(f"{key} is no config key, so --set cannot give it")
    done = burgers_rl.train(
        args.run,
        args.config,
        progress=not args.quiet,
        started=args.started,
        trust=args.trust,
        **keys,
    )
    if done.best and os.environ.get("RANK", "0") == "0":
        print(
            f"{args.run}: {done.steps:,} steps in {done.seconds:.0f} s; best validation cost "
            f"{done.best['val_cost']:,.5g} at step {done.best['steps']:,}"
        )


def evaluate(args: Namespace) -> None:
    if args.save:
        files.refuse_existing(args.save, args.force)
    with redirect_stdout(sys.stderr):  # the user's controller may print
        scores = burgers_rl.evaluate(
            *args.targets,
            keep=bool(args.save),
            solve=args.solve,
            refine=args.refine,
            **_selection(args),
        )
    if args.json:
        for score in scores:
            if count := score.seen.get("trained"):
                note = f"{score.target} trained on {count} of these cases (in-sample)"
                print(note, file=sys.stderr)
        print(json.dumps([score.to_dict() for score in scores], indent=2))
    else:
        print(tables.summary(scores))
    if args.save:
        save_scores(scores, args.save)


def render(args: Namespace) -> None:
    burgers_rl.render(
        *args.targets,
        out=args.out,
        case=args.case,
        frame=args.frame,
        force=args.force,
        **_selection(args),
    )
    if args.out:
        print(f"wrote {args.out}")


def compare(args: Namespace) -> None:
    page = burgers_rl.compare(
        *args.targets,
        out=args.out,
        solve=args.solve,
        refine=args.refine,
        columns=[name.strip() for name in args.columns.split(",") if name.strip()],
        force=args.force,
        **_selection(args),
    )
    print(f"wrote {page}")


def record(args: Namespace) -> None:
    recorded = burgers_rl.record(
        args.target, args.out, args.count, args.seed, args.force, **_selection(args)
    )
    print(f"wrote {len(recorded.rewards):,} episodes to {args.out}")


def export(args: Namespace) -> None:
    path = burgers_rl.export(args.run, args.out, args.checkpoint, args.force, args.task, args.trust)
    print(f"wrote {path}")


def sweep(args: Namespace) -> int:
    outcome = burgers_rl.sweep(args.file, args.out, args.workers, args.ray, args.force, args.trust)
    for name, problem in outcome.failed.items():
        print(f"trial {name} failed: {problem}", file=sys.stderr)
    for page in outcome.reports:
        print(f"wrote {page}")
    return 1 if outcome.failed else 0


def bench(args: Namespace) -> None:
    from burgers_rl.benchmarks import run

    rows = run(args.parts, args.seconds)
    print(json.dumps(rows, indent=2) if args.json else tables.as_text(rows))
