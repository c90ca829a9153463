"""Locks on folders that hold across nodes, without `flock` and without clocks that agree.

The lock of `NAME` is the folder `.NAME.lock`, with one empty file, a claim, for each holder. A
writer renames a folder with its claim into place, which fails unless the lock is absent or empty.
A reader adds its claim, and withdraws it if a writer's is there.

Whoever wants the lock deletes the claims of holders that are gone. One that was only suspended
then wakes up without its lock. So it writes only to drafts of its own, and calls `require_locks`
before it renames one into place; and its successor first takes those drafts away.
"""

import atexit
import errno
import hashlib
import logging
import os
import re
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from robomill.utils.errors import RobomillError
from robomill.utils.files import unless_read_only

log = logging.getLogger(__name__)

PARENTS_CLAIM = "ROBOMILL_CLAIM"
"""The environment variable through which a train job passes its claim on the run to its ranks."""
LONGEST_PAUSE = 0.5  # seconds between two tries
_CLAIM = re.compile(r"(writer|reader)\.(\w+\.\d+\.\d+)\.[0-9a-f]{32}")
_LOCK_IS_GONE = (errno.ENOENT, errno.ESTALE)
BEAT = 5.0
"""Seconds between heartbeats, with which a holder shows other nodes that it is alive."""
PATIENCE = 60.0
"""Seconds without a heartbeat after which a holder is considered dead."""


class HeldError(RobomillError):
    """Signals that another process is building or reading the folder."""


class LostLockError(RobomillError):
    """Signals that this process was presumed dead, and another may now hold the folder."""


@dataclass(frozen=True)
class Claim:
    """Represents one holder's file in a lock folder."""

    path: Path
    beats_with: "Claim | None" = None
    """Another claim of the same holder that this one links to, so that one heartbeat serves
    both."""

    def require(self) -> None:
        """Raises if the lock has been taken away."""
        try:
            os.close(os.open(self.path, os.O_RDONLY))  # NFS answers a mere stat from its cache
        except OSError as error:
            if error.errno not in _LOCK_IS_GONE:
                raise
            raise LostLockError(
                f"Another process took over {_locked_by(self.path.parent)} while this one was "
                "suspended or cut off from the disk. This one stops without writing there."
            ) from None


_held: set[Claim] = set()
_wanted: set[Claim] = set()
_heart: list[threading.Thread] = []


@contextmanager
def lock(
    folder: Path,
    *,
    shared: bool = False,
    wait: bool = True,
    holder: str | None = "job",
    meanwhile: Callable[[], object] = lambda: None,
    beats_with: Claim | None = None,
) -> Iterator[Claim]:
    """Locks `folder` exclusively to build or remove it, or `shared` to read it.

    `holder` names the other party in the waiting message; None suppresses the message. `meanwhile`
    is called between tries, and may raise to give up.
    """
    name = f"{'reader' if shared else 'writer'}.{own_name()}.{uuid.uuid4().hex}"
    claim, pause = Claim(_lock_of(folder).absolute() / name, beats_with), 0.01
    _wanted.add(claim)
    try:
        while not (_join(claim) if shared else _take(claim)):
            rivals = [c for c in _claims(claim.path.parent, writers_only=shared) if c != claim.path]
            if _clear_dead(rivals, until_sure=not wait, must_delete=True):
                if not wait:
                    raise HeldError(f"{folder} is in use by a running job.")
                if holder:
                    log.info(f"Waiting for another {holder} that holds {folder}")
                    holder = None
                meanwhile()
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
        _hold(claim)
        yield claim
    finally:
        _release(claim)


@contextmanager
def lock_all(
    folders: Collection[Path], *, shared: bool = False, wait: bool = True
) -> Iterator[None]:
    """Locks all the folders. Those of one step share a heartbeat, as there may be thousands."""
    if not wait:
        clear_dead_holders(folders)
    firsts: dict[Path, Claim] = {}
    with ExitStack() as locks:
        for folder in folders:
            held = lock(folder, shared=shared, wait=wait, beats_with=firsts.get(folder.parent))
            firsts.setdefault(folder.parent, locks.enter_context(held))
        yield


def require_locks() -> None:
    """Raises if this process, or the train job that started it, has lost any of its locks."""
    parents = [Claim(Path(path))] if (path := os.environ.get(PARENTS_CLAIM)) else []
    for claim in [*parents, *_held.copy()]:
        try:
            claim.require()
        except LostLockError:
            if claim in parents or claim in _held:  # or another thread has just released it
                raise


def is_being_built(folder: Path) -> bool:
    """Guesses without waiting whether a writer holds the folder. Clock skew may hide one.

    Each call counts as an observation of the writer, so `lock` need not wait out a dead one again.
    """
    return looks_held(folder, writers_only=True)


def looks_held(folder: Path, *, writers_only: bool = False) -> bool:
    """Guesses without waiting whether anyone builds or reads the folder."""
    for claim in _claims(_lock_of(folder), writers_only=writers_only):
        lives = _lives_here(claim)
        if lives is None and watch(_holder_of(claim), claim) is not False:
            lives = looks_fresh(claim)
        if lives:
            return True
    return False


def is_held(folder: Path) -> bool:
    """Returns whether anyone builds or reads the folder. Dead holders lose their locks."""
    return bool(_clear_dead(_claims(_lock_of(folder)), until_sure=True))


def clear_dead_holders(folders: Iterable[Path]) -> None:
    """Removes the claims of dead holders from these locks, with one wait for all nodes."""
    _clear_dead([claim for f in folders for claim in _claims(_lock_of(f))], until_sure=True)


def lockable_in(home: Path) -> list[Path]:
    """Lists the paths in `home` that have a lock, whether or not they exist."""
    return list(map(_locked_by, sorted(home.glob(".?*.lock/"))))


def _take(claim: Claim) -> bool:
    """Tries once to become the only holder."""
    home = claim.path.parent
    if claims := _claims(home):
        return claim.path in claims  # if a stale listing hid that the last try had worked
    draft = home.with_suffix(f".{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        _write(claim, draft)
        _remove_if_unused(home)  # not every file system renames onto an empty folder
        with _unless_raced():
            draft.rename(home)
    finally:
        with suppress(OSError):  # it was renamed into place
            (draft / claim.path.name).unlink(missing_ok=True)
            draft.rmdir()
    return claim.path in _claims(home)  # NFS may report an error for a rename that took place


def _join(claim: Claim) -> bool:
    """Tries once to become one of the readers."""
    home = claim.path.parent
    if _claims(home, writers_only=True):
        return False
    with _unless_raced():
        if home.is_file():
            _remove_if_unused(home)
    with _unless_raced():
        home.mkdir(parents=True, exist_ok=True)
        _write(claim, home)
    claims = _claims(home)  # once, since a listing that fails would hide a writer
    if claim.path in claims and not any(map(_is_writers, claims)):
        return True
    with _unless_raced():
        claim.path.unlink()
    return False


def _write(claim: Claim, home: Path) -> None:
    if first := claim.beats_with:
        (home / claim.path.name).symlink_to(Path("..", first.path.parent.name, first.path.name))
    else:
        (home / claim.path.name).touch(exist_ok=False)


def _clear_dead(claims: list[Path], *, until_sure: bool, must_delete: bool = False) -> list[Path]:
    """Deletes the claims of holders that are gone, and returns the others.

    With `until_sure`, those that look old are watched, all at once, until their holders touch
    them, drop them or count as gone. Otherwise each gets one look. Without `must_delete`, a user
    who has no right to delete a claim only passes over it.
    """
    living, is_announced = [], False
    while claims:
        unsure = []
        for claim in claims:
            lives = _lives_here(claim)
            if lives is None and until_sure and looks_fresh(claim):
                lives = True
            if lives is None:
                lives = watch(_holder_of(claim), claim)
            if lives is False:
                with _unless_raced(), nullcontext() if must_delete else unless_read_only():
                    claim.unlink()
                    claim.parent.rmdir()
            elif lives or not until_sure:
                living.append(claim)
            elif os.path.lexists(claim):
                unsure.append(claim)
        if claims := unsure:
            if not is_announced:
                is_announced, folder = True, _locked_by(claims[0].parent)
                log.info(f"Watching whether another node still holds {folder}")
            time.sleep(LONGEST_PAUSE)
    return living


def _lives_here(claim: Path) -> bool | None:
    holder = _holder_of(claim)
    if holder == own_name():  # it may have come back from the trash with its run
        return any(own.path.name == claim.name for own in _wanted.copy() | _held.copy())
    return lives_here(holder)


def _holder_of(claim: Path) -> str:
    return claim.name.partition(".")[2].rpartition(".")[0]


def _claims(home: Path, *, writers_only: bool = False) -> list[Path]:
    try:
        found = [path for path in home.iterdir() if _CLAIM.fullmatch(path.name)]
    except OSError as error:
        if error.errno not in (errno.ENOTDIR, *_LOCK_IS_GONE):
            raise
        return []
    return [path for path in found if not writers_only or _is_writers(path)]


def _is_writers(claim: Path) -> bool:
    return claim.name.startswith("writer.")


def _remove_if_unused(home: Path) -> None:
    with _unless_raced():
        if home.is_file():  # in a results folder of the first release
            with suppress(IsADirectoryError):
                home.unlink()
        for stray in [path for path in home.iterdir() if not _CLAIM.fullmatch(path.name)]:
            stray.unlink()  # such as a file manager's, which would keep every writer out
        home.rmdir()


@contextmanager
def _unless_raced() -> Iterator[None]:
    """Ignores the errors that mean that another process has just taken or dropped the lock."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, *_LOCK_IS_GONE):
            raise


def _hold(claim: Claim) -> None:
    _held.add(claim)
    _wanted.discard(claim)
    if not _heart:
        _heart.append(heart := threading.Thread(target=_keep_beating, daemon=True))
        heart.start()


def _keep_beating() -> None:
    # Leave signals to the main thread.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        time.sleep(BEAT)
        for claim in _held.copy():
            if not claim.beats_with:
                with suppress(OSError):  # `require_locks` tells whether it is lost
                    os.utime(claim.path)


def _release(claim: Claim) -> None:
    if claim in _held or claim in _wanted:  # false in a forked child
        _held.discard(claim)
        _wanted.discard(claim)
        with suppress(OSError):  # a claim that stays is deleted by the next to want the lock
            claim.path.unlink()
            claim.path.parent.rmdir()


@atexit.register
def _release_all() -> None:
    for claim in _held.copy():
        _release(claim)


def _forget_all() -> None:
    _held.clear()
    _wanted.clear()
    _heart.clear()


os.register_at_fork(after_in_child=_forget_all)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def _locked_by(home: Path) -> Path:
    return home.with_name(home.stem.removeprefix("."))


def own_name() -> str:
    """Returns a unique name for this process, `MACHINE.PID.START`."""
    return f"{_machine()}.{os.getpid()}.{_start_of(os.getpid())}"


def lives_here(holder: str) -> bool | None:
    """Returns whether the process with this `own_name` lives, or None if only its node can tell."""
    machine, pid, start = holder.split(".")
    if machine != _machine():
        return None
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # it is another user's
    try:
        is_zombie = psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return not is_zombie and _start_of(int(pid)) == start
    except (OSError, psutil.Error):  # /proc may hide the processes of others
        return None


def looks_fresh(claim: Path) -> bool:
    """Returns whether the claim was touched lately, going by clocks that may disagree."""
    touched = _touched(claim)
    return touched is not None and abs(time.time() - touched / 1e9) < PATIENCE


@dataclass
class _Silence:
    touched: int | None
    looked: float
    seconds: float = 0
    has_beaten: bool = False


_silences: dict[str, _Silence] = {}


def watch(holder: str, claim: Path) -> bool | None:
    """Takes one more look at a claim, and returns whether its holder lives, or None if unsure yet.

    It compares a time stamp only with others of the same holder, so clocks need not agree. A holder
    touches all its claims at about the same time, so one that is gone is waited for only once.
    """
    touched, now = _touched(claim), time.monotonic()
    silence = _silences.setdefault(holder, _Silence(touched, now))
    if touched is not None and abs(touched - (silence.touched or 0)) > 2e9 * BEAT:
        silence = _silences[holder] = _Silence(touched, now, has_beaten=bool(silence.touched))
    # A long gap between two looks may be an outage of the disk, which stalled the holder too.
    silence.seconds += min(now - silence.looked, BEAT)
    silence.looked = now
    if silence.seconds >= PATIENCE:
        return False
    return True if silence.has_beaten else None


def _touched(claim: Path) -> int | None:
    try:
        # NFS answers a mere stat from its cache.
        with suppress(PermissionError), claim.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return claim.stat().st_mtime_ns
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # or its holder has just dropped it
            raise
        return None


def _machine() -> str:
    """Names the processes whose ids this one can look up: one boot of a host, or one container."""
    facts = [socket.gethostname()]
    with suppress(OSError):  # these files exist only on Linux
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _start_of(pid: int) -> str:
    if psutil.LINUX:  # ticks since boot, since psutil's value moves when the clock is set
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return str(round(psutil.Process(pid).create_time()))
