"""The arguments of each command. This imports nothing heavy, so `--help` is instant."""

from argparse import ArgumentParser, ArgumentTypeError

from burgers_rl import __version__

TARGET = (
    "a run folder, module:callable, or zero, ground-truth, nudging, lqr, mpc, optimal or pretrained"
)
SEVERAL = "also a glob or a folder of runs"


def count(text: str) -> int:
    """A whole number, also as 1e6."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise ArgumentTypeError(f"{text} is not a whole number") from None
        return int(float(text))


def _shared_options() -> tuple[ArgumentParser, ...]:
    task = ArgumentParser(add_help=False)
    task.add_argument("--task", metavar="NAME", help="a named task; `burgers-rl tasks` lists them")
    task.add_argument("--config", metavar="FILE.toml", help="a file of settings")
    task.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE",
        help="one setting; repeatable; `burgers-rl keys` lists them",
    )  # fmt: skip
    trust = ArgumentParser(add_help=False)
    trust.add_argument(
        "--trust", action="append", default=[], metavar="MODULE",
        help="let runs and files load the code that they name from this module; repeatable",
    )  # fmt: skip
    cases = ArgumentParser(add_help=False, parents=[task, trust])
    cases.add_argument("--data", metavar="PATH", help="a case file or a folder of phiflow scenes")
    cases.add_argument("--range", metavar="A:B", help="default: all of --data, else the test range")
    cases.add_argument("--transfer", action="store_true", help="allow runs of another task")
    cases.add_argument("--checkpoint", choices=["best", "latest"], default="best")
    cases.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    force = ArgumentParser(add_help=False)
    force.add_argument("--force", action="store_true", help="replace an existing output")
    return task, trust, cases, force


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="burgers-rl", description="Learn to steer Burgers' equation with the least force."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    task, trust, cases, force = _shared_options()

    def command(name: str, summary: str, *parents: ArgumentParser) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    p = command("demo", "train for 90 seconds, score the policy and write a GIF")
    p.add_argument("--run", default="runs/demo", help="default: %(default)s")
    p.add_argument("--minutes", type=float, default=1.5)

    command("tasks", "list the named tasks")

    p = command("keys", "list the config keys, with their defaults and meanings")
    p.add_argument("--task", metavar="NAME", help="the named task whose defaults to show")
    p.add_argument("--algo", metavar="NAME", help="the learner whose keys and defaults to show")
    p.add_argument("--json", action="store_true", help="print one JSON list")

    p = command("info", "describe a run, a folder of runs, a case file or a recording")
    p.add_argument("path", metavar="PATH")
    p.add_argument("--json", action="store_true", help="print one JSON list")

    generate = p = command("generate", "draw cases into a file", task, force)
    p.add_argument("out", metavar="OUT.npz")

    p = command("train", "train a policy, or resume a run", task, trust)
    p.add_argument("run", metavar="RUN", help="the run's folder")
    p.add_argument(
        "--algo",
        metavar="NAME",
        help="ppo (default), diffphys, stock-ppo, a2c, sac, td3, ddpg, tqc, dynamics, bc, gail "
        "or module:Class",
    )
    p.add_argument("--seed", type=int)
    budget = p.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, help="total over all starts; a new run's is 10")
    budget.add_argument("--steps", type=count, help="total environment steps")
    p.add_argument("--data", metavar="PATH", help="train on stored cases, or on 'fixed-set'")
    p.add_argument("--device", help="cpu (default) or cuda")
    p.add_argument("--quiet", action="store_true", help="no progress bar")

    evaluate = p = command("evaluate", "score targets on the same cases", cases, force)
    p.add_argument("--json", action="store_true", help="print one JSON list")
    p.add_argument("--save", metavar="FILE.npz", help="write per-case costs, states and forces")

    render = p = command("render", "watch targets on one case", cases, force)
    p.add_argument("--case", type=int, default=0, metavar="I", help="within the range; default 0")
    p.add_argument("--frame", type=int, metavar="K", help="a still's step; default: the last")
    where = p.add_mutually_exclusive_group(required=True)
    where.add_argument("--out", metavar="FILE", help="a .gif, .png or .pdf")
    where.add_argument("--live", action="store_true", help="play it in a window")

    compare = p = command("compare", "write an HTML report on several targets", cases, force)
    p.add_argument("--out", metavar="DIR", required=True)
    p.add_argument(
        "--columns", default="", metavar="A,B", help="of the LaTeX table, as the page names them"
    )

    record = p = command("record", "store a target's episodes as a Minari dataset", cases, force)
    p.add_argument("target", metavar="TARGET", help=TARGET)
    p.add_argument("--out", metavar="FILE", required=True)

    p = command("export", "write a policy that runs without this package", trust, force)
    p.add_argument("--task", metavar="NAME", help="build it for this task, not its own")
    p.add_argument("run", metavar="RUN", help="a run folder, or pretrained")
    p.add_argument("--out", metavar="FILE.pt2", help="default: the run's name with .pt2")
    p.add_argument("--checkpoint", choices=["best", "latest"], default="best")

    p = command("sweep", "train a grid of settings and seeds, then compare them", trust, force)
    p.add_argument("file", metavar="FILE.toml")
    p.add_argument("--out", metavar="DIR", required=True)
    p.add_argument("--workers", type=int, help="trials at a time; default: as the cores allow")
    p.add_argument("--ray", metavar="ADDRESS", help="a running Ray cluster, as host:port")

    p = command("bench", "time each part beside a baseline")
    p.add_argument("parts", nargs="*", metavar="PART", help="solver, env, learners or commands")
    p.add_argument("--seconds", type=float, default=0.5, help="per measurement")
    p.add_argument("--json", action="store_true", help="print one JSON list")

    for p in (evaluate, render, compare):
        p.add_argument("targets", nargs="+", metavar="[LABEL=]TARGET", help=f"{TARGET}; {SEVERAL}")
    for p in (generate, evaluate, compare):
        p.add_argument("--solve", action="store_true", help="find each case's best-known cost")
    for p in (evaluate, compare):
        p.add_argument(
            "--refine", type=int, metavar="N", help="also give the cost on a plant N times as fine"
        )
    for p in (generate, record):
        p.add_argument("--count", type=count, help="fresh cases; default 1000")
        p.add_argument("--seed", type=int, help="of the fresh cases; default 0")
    generate.set_defaults(count=1000, seed=0)
    return parser
