"""One version of metafit with its bundle, and each way into it. Servers listen on loopback."""

import http.client
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.end_to_end.photos import FRAMES, Photos, variant
from benchmarks.end_to_end.rows import Row

CHECKOUT = Path(__file__).parents[2]
_BOUNDARY = b"6f1d0b6c0a8e4f7bb1c3"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    pictures: int


class Version(ExitStack):
    """Starts each process when a row first needs it. `close` ends them."""

    def __init__(self, source: Path, bundle: Path, folder: Path) -> None:
        super().__init__()
        self._source, self._bundle, self._folder = source.resolve(), bundle.resolve(), folder
        paths = [str(self._source), str(CHECKOUT), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self._catalog = folder / "catalog"
        self._catalog.mkdir(parents=True)

    def accepts(self, role: str, file: Path) -> bool:
        return self._ask("accepts", role, file)

    def measure(self, row: Row, photos: Photos, requests: int) -> Timing:
        """Time `requests` requests of the row, or one command."""
        people, garments = (
            [photos.file(role, kind, number) for number in range(count)]
            for role, kind, count in zip(("person", "garment"), row[2:4], row.folders, strict=True)
        )
        if row.way == "run":
            return self._run(row, people, garments)
        if row.way in ("python", "replay"):
            if row.way == "python" and not row.known:
                files = [(self._anew(people), self._anew(garments)) for _ in range(requests)]
            else:
                files = [(people, garments)] * requests
            return Timing(*self._ask("measure", row, files))
        pair = {"person": people[0].read_bytes(), "garment": garments[0].read_bytes()}
        return self._served(row, pair, requests)

    def _anew(self, files: list[Path]) -> list[Path]:
        copies = [self._folder / f"{time.perf_counter_ns()} {file.name}" for file in files]
        for file, copy in zip(files, copies, strict=True):
            copy.write_bytes(variant(file.read_bytes()))
        return copies

    def _command(self, name: str, *arguments: object) -> list[str]:
        program = f"import sys; from metafit.cli.{name} import main; sys.exit(main())"
        return [sys.executable, "-c", program, *map(str, arguments)]

    def _start(self, command: list[str], **pipes: int) -> subprocess.Popen:
        process = subprocess.Popen(command, env=self._environment, text=True, **pipes)
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def _finish(self, command: list[str]) -> None:
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().splitlines()[-1])

    @cached_property
    def _worker(self) -> subprocess.Popen:
        command = [sys.executable, "-m", "benchmarks.end_to_end.worker", str(self._bundle)]
        return self._start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _ask(self, *request: object):
        print(json.dumps(request, default=str), file=self._worker.stdin, flush=True)
        if isinstance(answer := json.loads(self._worker.stdout.readline()), str):
            raise RuntimeError(answer)
        return answer

    def _run(self, row: Row, people: list[Path], garments: list[Path]) -> Timing:
        """Time a whole command, with its start-up."""
        place = self._folder / f"{row.person} {row.folders}"
        given = people[0], garments[0], place / f"result.{row.format}"
        if row.folders != (1, 1):
            given = place / "people", place / "garments", place / "results"
            for folder, files in zip(given, (people, garments), strict=False):
                if not folder.exists():
                    folder.mkdir(parents=True)
                    for copy in self._anew(files):
                        copy.rename(folder / copy.name)
        options = ["--person", given[0], "--garment", given[1], "-o", given[2]]
        options += ["--sheet", "--save-stages", given[2] / "stages"] * ("sheet" in row.feature)
        command = self._command("run", "-q", "--engine", self._bundle, *options)
        if row.feature != "resume":
            shutil.rmtree(place / "results", ignore_errors=True)
        elif not given[2].exists():
            self._finish(command)
        pictures = FRAMES if row.person == "clip" else len(people) * len(garments)
        return _timed(partial(self._finish, command), _ended_cpu_seconds, pictures)

    def _served(self, row: Row, pair: dict[str, bytes], requests: int) -> Timing:
        if row.way == "triton":
            send, known = partial(self._triton, "tryon_photos"), pair
        else:
            send = partial(self._post, "/trace" if row.feature == "trace" else "/tryon")
            known = self._uploaded(pair) if row.known else {}
        extra = {} if row.format == "pixels" else {"format": row.format.encode()}
        forms = [
            (known if row.known else {role: variant(file) for role, file in pair.items()}) | extra
            for _ in range(requests)
        ]

        def request(form: dict[str, bytes]) -> None:
            if isinstance(refusal := send(**form), tuple):
                raise RuntimeError(refusal)

        with ThreadPoolExecutor(row.threads) as pool:
            return _timed(lambda: list(pool.map(request, forms)), _running_cpu_seconds, requests)

    @cached_property
    def _server(self) -> str:
        options = "--engine", self._bundle, "--catalog", self._catalog, "--port=0"
        server = self._start(self._command("serve", *options), stderr=subprocess.PIPE)
        lines = []
        for line in server.stderr:
            if "serving on" in line:
                return urlsplit(line.split()[-1]).netloc
            lines.append(line)
        raise RuntimeError("".join(lines))

    def _uploaded(self, pair: dict[str, bytes]) -> dict[str, bytes]:
        """Give the ids of a pair whose encodings the server holds."""
        (self._catalog / "top.jpg").write_bytes(pair["garment"])
        person = json.loads(self._post("/people", person=pair["person"]))["id"]
        self._post("/tryon", **(ids := {"person_id": person.encode(), "garment_id": b"top"}))
        return ids

    def _post(self, route: str, **fields: bytes) -> bytes | tuple[int, bytes]:
        parts = []
        for name, content in fields.items():
            head = f'Content-Disposition: form-data; name="{name}"'
            head += '; filename="photo"' * (name in ("person", "garment"))
            parts += b"--" + _BOUNDARY, head.encode(), b"", content
        body = b"\r\n".join([*parts, b"--" + _BOUNDARY + b"--", b""])
        headers = {"Content-Type": b"multipart/form-data; boundary=" + _BOUNDARY}
        with closing(http.client.HTTPConnection(self._server)) as connection:
            connection.request("POST", route, body, headers)
            answer = connection.getresponse()
            return answer.read() if answer.status == 200 else (answer.status, answer.read())

    @cached_property
    def _triton(self):
        sys.path.append(str(CHECKOUT / "tests"))
        from real_triton import HOME, running_triton

        if not HOME.exists():
            raise RuntimeError("there is no Triton; `make test-slow` fetches it")
        models = self._folder / "triton/models"
        self._finish(self._command("export", "triton", self._bundle, "-o", models))
        return self.enter_context(running_triton(models, "tryon_photos", source=self._source))


def _timed(work, cpu_seconds, pictures: int) -> Timing:
    used, start = cpu_seconds(), time.perf_counter()
    work()
    return Timing(time.perf_counter() - start, cpu_seconds() - used, pictures)


def _ended_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _running_cpu_seconds() -> float:
    """Sum the CPU time of this process's children, and of theirs, which are Triton's instances."""
    fields = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields[file.parent.name] = file.read_text().rpartition(")")[2].split()
    parents = {str(os.getpid())}
    parents |= {process for process, its in fields.items() if its[1] in parents}
    ticks = sum(int(its[11]) + int(its[12]) for its in fields.values() if its[1] in parents)
    return ticks / os.sysconf("SC_CLK_TCK")
