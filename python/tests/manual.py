"""Reads the Markdown pages, and runs the terminal sessions in them. CONTRIBUTING.md has their conventions."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
LORA = ROOT / "docs/tutorials/7-lora.md"
# With its unit of size or time, which changes as it grows.
NUMBER = r"-?\d+(?:[.,]\d+)*(?:e-?\d+)?(?:\s+[KMG]iB|\s+s\b|m ?\d+s\b|[ms]\b)?"


@dataclass
class Typed:
    command: str
    shown: list[str] = field(default_factory=list)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def session(page, machine):
    """What the page types at this machine's prompt, each with the output that it shows."""
    typed = []
    for block in tokens(page):
        if block.type == "fence" and block.content.startswith(f"{machine}$ "):
            for line in block.content.splitlines():
                if line.startswith(f"{machine}$ "):
                    typed.append(Typed(line.removeprefix(f"{machine}$ ")))
                else:
                    typed[-1].shown.append(line)
    return typed


def pages_typed_at(machine):
    return [page for page in PAGES if session(page, machine)]


def pattern(line):
    def literal(text):
        words = [re.escape(part).replace(r"\ ", " ") for part in re.split(NUMBER, text)]
        # Tables grow with their numbers.
        return NUMBER.join(re.sub(" +", r"\\s+", re.sub("─+", "─+", part)) for part in words)

    return ".*".join(map(literal, line.strip().split("...")))


def first_missing(shown, output):
    """The first of the shown lines that the output does not have, in that order."""
    lines = iter(line.strip() for line in output.splitlines())
    wanted = (line for line in shown if line.strip() not in ("", "..."))
    return next((line for line in wanted if not any(re.fullmatch(pattern(line), real) for real in lines)), None)


def follow(typed, folder, env, adapt=lambda command: command):
    """Types the commands as a reader would, and holds them to what the page shows."""
    trail = folder / ".pwd"
    for step, after in zip(typed, [*typed[1:], Typed("")], strict=True):
        if step.command == "echo $?":
            continue
        script = f'set -o pipefail; {adapt(step.command)}\nstatus=$?; pwd > "$0"; exit $status'
        done = subprocess.run(
            ["bash", "-c", script, trail],
            cwd=folder,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        folder = Path(trail.read_text().strip())
        print(f"$ {step.command}\n{done.stdout}")
        assert done.returncode == (int(after.shown[0]) if after.command == "echo $?" else 0), step.command
        assert first_missing(step.shown, done.stdout) is None, step.command


def follow_on_a_laptop(page, home, hpurun):
    (home / "hpurun").symlink_to(ROOT)
    (home / "tutorials").mkdir()
    # Downloads stay where they were, so that each is made once.
    caches = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))}
    env = {**os.environ, **caches, "HOME": str(home), "PATH": f"{hpurun.parent}:{os.environ['PATH']}"}
    follow(session(page, "laptop"), home / "tutorials", env)
