"""`launch` and `recipe`: what `cmd.sh` and the shell driver call."""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from espnet_ext.cli.arguments import Args, command, option
from espnet_ext.common.errors import UserError

_RUN_OPTIONS = (
    "config systems stage stop_stage nj ngpu num_nodes datadir dumpdir expdir train_set valid_set test_sets trained"
)


def launch(args: Args) -> int:
    """Run an array of jobs here or on Slurm, in the manner of Kaldi's run.pl."""
    from espnet_ext.recipe.launch.array import Job

    match = re.fullmatch(r"(\w+)=(\d+):(\d+)", args.range)
    numbers = range(int(match[2]), int(match[3]) + 1) if match else range(0)
    if not match or not numbers or not args.command or (len(numbers) > 1 and match[1] not in args.log):
        raise UserError("usage: launch [options] JOB=1:N LOG.JOB.log COMMAND...")
    for name, minimum in (("gpu", 0), ("max_requeues", 0), ("jobs_per_gpu", 1), ("max_jobs_run", 1)):
        if (value := getattr(args, name)) is not None and value < minimum:
            raise UserError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}")
    jobs = [
        Job(n, Path(args.log.replace(match[1], str(n))), [word.replace(match[1], str(n)) for word in args.command])
        for n in numbers
    ]
    gangs = [jobs] if args.gang else [[job] for job in jobs]
    if not args.slurm:
        from espnet_ext.recipe.launch.local import run_locally

        return run_locally(gangs, args.gpu, args.jobs_per_gpu, args.max_jobs_run)

    from espnet_ext.recipe.launch.slurm import run_on_slurm

    resources = {
        "time": args.time,
        "cpus-per-task": args.num_threads,
        "mem": args.mem,
        "gres": args.gpu and f"gpu:{args.gpu}",
    }
    for name, separator, value in (text.partition("=") for text in args.sbatch):
        resources[name.lstrip("-").replace("_", "-")] = value if separator else True
    sbatch = {name: value for name, value in resources.items() if value}
    return run_on_slurm(gangs, {"time": "0"} | sbatch, args.max_requeues, args.max_jobs_run)


def _run_of(args: Args) -> Any:
    from espnet_ext.recipe.run import Run, RunOptions

    values = {name: getattr(args, name) for name in _RUN_OPTIONS.split()}
    values |= {name: values[name].split() for name in ("systems", "test_sets")}
    values |= {"recipe": Path.cwd(), "overrides": args.set, "trained": args.trained or None}
    return Run(RunOptions.parse(values, "run.sh"))


def _plan_gpu_check(args: Args) -> None:
    """Print the round file of the GPU check, if the run needs one."""
    from espnet_ext.recipe.gpu_preflight import plan_gpu_check

    run = _run_of(args)
    if round_file := plan_gpu_check(run, args.cuda_cmd):
        print(run.shown(round_file))


def _check_gpu(args: Args) -> None:
    """Run a kernel on each GPU of this job."""
    from espnet_ext.recipe.gpu_preflight import run_gpu_check

    run_gpu_check(args.round)


def _check(args: Args) -> None:
    """Check the config, SCTK and the models."""
    from espnet_ext.recipe.preflight import check_tools

    check_tools(_run_of(args))


def _begin(args: Args) -> None:
    """Start a run, and print the first stage with work to do."""
    from espnet_ext.recipe.preflight import begin

    print(begin(_run_of(args)))


def _next(args: Args) -> None:
    """Print the number of jobs and the file of a stage's next round, if it has one."""
    from espnet_ext.recipe.rounds import next_round
    from espnet_ext.recipe.run import Run

    if found := next_round(Run.last_in(args.expdir), args.stage):
        print(found[0], Run.shown(found[1]))


def _work(args: Args) -> None:
    """Do one job of a round."""
    from espnet_ext.recipe.rounds import work

    work(args.round.absolute(), args.job)


def _confirm(args: Args) -> None:
    """Fail unless every job of a round has finished."""
    from espnet_ext.recipe.outcomes import confirm

    confirm(args.round, args.logs)


def _run(args: Args) -> None:
    """Run the stages: the shell driver, with the options of run.sh."""
    os.execvp("bash", ["bash", str(Path(__file__).parents[1] / "recipe" / "asr2.sh"), *args.arguments])


def _python(args: Args) -> None:
    """Run a recipe's script with this installation's Python."""
    sys.argv, sys.path[0] = args.arguments, str(Path(args.arguments[0]).parent.absolute())
    runpy.run_path(args.arguments[0], run_name="__main__")


def add_commands(commands: Any) -> None:
    launcher = command(commands, "launch", launch)
    option(launcher, "slurm", action="store_true", help="submit to Slurm instead of running here")
    option(launcher, "max-jobs-run", type=int, metavar="N", help="jobs at once (default: as GPUs or cores allow)")
    option(launcher, "gpu", type=int, default=0, metavar="N", help="GPUs a job; it waits until they are free")
    option(launcher, "gang", action="store_true", help="start all jobs together; on Slurm, as one job with a node each")
    option(launcher, "jobs-per-gpu", type=int, default=1, metavar="N", help="local: jobs that share a GPU (default: 1)")
    option(launcher, "num-threads", metavar="N", help="Slurm: cores a job")
    option(launcher, "mem", help="Slurm: memory a job, such as 16G")
    option(launcher, "time", default="1-00:00:00", help="Slurm: time limit (default: one day)")
    option(launcher, "max-requeues", type=int, default=30, metavar="N", help="Slurm: at the time limit (default: 30)")
    option(launcher, "sbatch", action="append", default=[], metavar="NAME[=VALUE]", help="Slurm: any other option")
    launcher.add_argument("range", metavar="JOB=1:N")
    launcher.add_argument("log", metavar="LOG")
    launcher.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")

    steps = commands.add_parser("recipe", help="The steps of run.sh.").add_subparsers(required=True, metavar="STEP")
    for name, step in (("plan-gpu-check", _plan_gpu_check), ("check", _check), ("begin", _begin)):
        parser = command(steps, name, step)
        option(parser, "set", action="append", default=[])
        for key in _RUN_OPTIONS.split():
            option(parser, key, required=True)
        if step is _plan_gpu_check:
            option(parser, "cuda_cmd", required=True)
    for name, step, arguments in (
        ("check-gpu", _check_gpu, {"round": Path}),
        ("next", _next, {"expdir": Path, "stage": int}),
        ("work", _work, {"round": Path, "job": int}),
        ("confirm", _confirm, {"round": Path, "logs": str}),
    ):
        parser = command(steps, name, step)
        for key, kind in arguments.items():
            parser.add_argument(key, type=kind)
    for name, step in (("run", _run), ("python", _python)):
        # These pass their arguments on untouched, so nothing may count as an option.
        parser = steps.add_parser(name, help=step.__doc__, prefix_chars="\0", add_help=False)
        parser.add_argument("arguments", nargs="*")
        parser.set_defaults(run=step)
