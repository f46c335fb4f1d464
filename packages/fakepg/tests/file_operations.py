"""A job of random file operations. It prints the result of each, and all that it then sees.

Its arguments are a folder from `plant`, a seed, a count, and the program of file_calls.cpp.
"""

import hashlib
import mmap
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "c", "d e"]
LONG_AGO = 10**9


def plant(root, seed):
    """A working folder and one beside it, each with files, folders and links."""
    choose = random.Random(seed)

    def fill(folder, depth):
        folder.mkdir(parents=True)
        for name in choose.sample(NAMES, 3):
            kind, path = choose.random(), folder / name
            if kind < 0.45 and depth:
                fill(path, depth - 1)
            elif kind < 0.8:
                path.write_text(f"real {choose.random()}")
            elif kind < 0.9 and (files := [p for p in sorted(root.rglob("*")) if is_file(p)]):
                os.link(choose.choice(files), path)
            else:
                path.symlink_to(choose.choice(NAMES))

    fill(root / "work", 2)
    fill(root / "other", 2)
    for path in root.rglob("*"):
        os.utime(path, (LONG_AGO, LONG_AGO), follow_symlinks=False)


def is_file(path):
    return path.is_file() and not path.is_symlink()


def view(folder, root):
    """Everything in it, but for what differs between two copies."""
    found = []
    for entry in sorted(os.scandir(folder), key=lambda each: each.name):
        facts = entry.stat(follow_symlinks=False)
        assert entry.is_dir(follow_symlinks=False) == stat.S_ISDIR(facts.st_mode)
        assert entry.is_symlink() == stat.S_ISLNK(facts.st_mode)
        if entry.is_symlink():
            inside = os.readlink(entry).replace(root, ""), os.path.exists(entry)
        elif entry.is_dir():
            inside = view(entry.path, root)
        elif stat.S_ISREG(facts.st_mode):
            inside = facts.st_size, hashlib.md5(Path(entry).read_bytes()).hexdigest()[:6]
        else:
            inside = None
        time = int(facts.st_mtime) if facts.st_mtime <= LONG_AGO else "now"
        found.append((entry.name, oct(facts.st_mode), time, inside))
    return found


def update(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = 33


def insert(path):
    database = sqlite3.connect(path)
    try:
        with database:
            database.execute("create table if not exists t (x)")
            database.execute("insert into t values (1)")
        return database.execute("select count(*) from t").fetchall()
    finally:
        database.close()


def replace(path):
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write(b"whole")
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
        raise


def inside_of(folder, name):
    """Through a descriptor that was opened before the folder changed."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=descriptor))
        assert os.path.samestat(os.fstat(descriptor), os.stat(folder))
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def moved_under_us(folder, target):
    home, target = os.getcwd(), os.path.realpath(os.path.dirname(target)) + "/moved"
    os.chdir(folder)
    try:
        os.rename(os.getcwd(), target)
        Path("left").write_text("behind")
        return os.getcwd(), sorted(os.listdir())
    finally:
        os.chdir(home)


PYTHON = {
    "write": lambda a, b: Path(a).write_text("from Python"),
    "append": lambda a, b: print("more", file=open(a, "a"), flush=True),  # noqa: SIM115
    "update": lambda a, b: update(a),
    "truncate": lambda a, b: os.truncate(a, 3),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a, ignore_errors=True),
    "mkdir": lambda a, b: os.mkdir(a),
    "rename": os.rename,
    "link": lambda a, b: os.link(a, b, follow_symlinks=False),
    "symlink": lambda a, b: os.symlink(os.path.realpath(a), b),
    "relative symlink": lambda a, b: os.symlink(os.path.basename(a) or "a", b),
    "protect": lambda a, b: os.chmod(a, 0o555),
    "chmod": lambda a, b: os.chmod(a, 0o700),
    "utime": lambda a, b: os.utime(a, (3, 4), follow_symlinks=False),
    "copy": shutil.copy2,
    "sqlite": lambda a, b: insert(a),
    "replace": lambda a, b: replace(a.rstrip("/")),
    "realpath": lambda a, b: os.path.realpath(a),
    "access": lambda a, b: [os.access(a, each) for each in (os.F_OK, os.W_OK, os.X_OK)],
    "dir_fd": lambda a, b: inside_of(a, os.path.basename(b) or "a"),
    "cwd": moved_under_us,
}
SHELL = [
    'echo shell > "$1"',
    'echo more >> "$1"',
    'mv -f "$1" "$2"',
    'rm -rf "$1"',
    'mkdir -p "$1/a/b"',
    'test -f "$1" && cp -p "$1" "$2"',
    'ln -sfn "${1##*/}" "$2"',
    'touch "$1"',
    'test -f "$1" && sed -i s/real/edited/ "$1"',
    'cd "$1" && pwd -P && find . | sort',
    'tar -cf - -C "$1" . | tar -tf - | sort',
    'printf "#!/bin/sh\\necho \\$0 \\$1" > "$1" && chmod +x "$1" && "$1" word',
]
C = "write update create empty ensure unlink rmdir mkdir rename noreplace fchmod futimens reopen"


def main(root, seed, count, program):
    choose = random.Random(seed)
    os.chdir(f"{root}/work")

    def path():
        start = choose.choice(["./", "./", "../other/", f"{root}/work/", f"{root}/other/"])
        names = choose.choices(NAMES, k=choose.choice([1, 1, 1, 2, 2, 3]))
        return start + "/".join(names) + choose.choice([*[""] * 15, "/"])

    def run(*words):
        done = subprocess.run(words, capture_output=True, text=True)
        return done.returncode, done.stdout

    for _ in range(int(count)):
        kind, paths = choose.random(), (path(), path())
        try:
            if kind < 0.6:
                name = choose.choice([*PYTHON])
                result = PYTHON[name](*paths)
            elif kind < 0.8:
                result = run("sh", "-c", name := choose.choice(SHELL), "sh", *paths)
            else:
                result = run(program, name := choose.choice(C.split()), *paths)
        except (OSError, ValueError, sqlite3.Error) as error:
            result = type(error).__name__, getattr(error, "errno", None)
        seen = [view(f"{root}/{each}", root) for each in ("work", "other")]
        print(repr((name, paths, result)).replace(root, ""), seen, sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
