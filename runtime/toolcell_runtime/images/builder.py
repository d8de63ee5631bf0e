"""The Docker operations that builds need. Each reports a failure as a SetupError."""

import fcntl
import io
import json
import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import docker
import platformdirs
import requests
import urllib3
from docker.auth import resolve_repository_name
from docker.errors import APIError, DockerException, NotFound
from docker.types import LogConfig
from docker.utils import parse_repository_tag

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.images.config import SOURCES, ImagesConfig
from toolcell_runtime.images.credentials import credentials_for
from toolcell_runtime.images.docker_host import connect
from toolcell_runtime.images.folder import File, pack

_log = logging.getLogger(__name__)

REGISTRY_SECONDS = 5
PROBE_SECONDS = 120


@dataclass(frozen=True)
class Image:
    """What the engine reports about an image. `triggers` are its ONBUILD instructions."""

    id: str
    labels: Mapping[str, str]
    environment: tuple[tuple[str, str], ...]
    triggers: tuple[str, ...]
    digests: tuple[str, ...]
    has_volumes: bool = False
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    working_folder: str = ""
    tags: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()


def dockerfile(name: str) -> str:
    """Reads one of Toolcell's Dockerfile templates, which has `{fields}` to fill in."""
    return (SOURCES / "dockerfiles" / f"{name}.Dockerfile").read_text()


def _repository(name: str) -> tuple[str, str]:
    """The registry and the path, however the name is spelt."""
    untagged, _ = parse_repository_tag(name.partition("@")[0])
    registry, path = resolve_repository_name(untagged)
    return registry, path.removeprefix("library/")


def _error_in(event: Mapping[str, Any]) -> str:
    """Older engines fill in both fields. `error` is deprecated."""
    detail = event.get("errorDetail") or {}
    return str(detail.get("message") or event.get("error") or detail or "")


@contextmanager
def _as_setup_error(what: str) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise SetupError(f"Cannot {what}: {error.explanation}") from error
    except urllib3.exceptions.TimeoutError as error:
        raise SetupError(f"Cannot {what} within [images] build_seconds.") from error
    except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise SetupError(f"Cannot {what}: the Docker engine failed ({error}).") from error


@contextmanager
def open_builder(
    config: ImagesConfig, progress: Callable[[str], None], *, refresh: bool = False
) -> Iterator["ImageBuilder"]:
    with connect(timeout=math.ceil(config.build_seconds)) as engine:
        yield ImageBuilder(engine, config, progress, refresh=refresh)


@dataclass
class ImageBuilder:
    """One build's engine connection. With `refresh`, it rebuilds and pulls images that exist."""

    engine: docker.APIClient
    config: ImagesConfig
    progress: Callable[[str], None]
    refresh: bool = False
    built_tags: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    """The ids of Toolcell's own images that were built or found."""

    def find(self, name: str) -> Image | None:
        with _as_setup_error(f"look up the image {name}"):
            try:
                details = self.engine.inspect_image(name)  # type: ignore[no-untyped-call]
            except NotFound:
                return None
        if name.startswith("toolcell/"):
            self.used.add(details["Id"])
        config = details.get("Config") or {}
        variables = (line.partition("=") for line in config.get("Env") or ())
        return Image(
            id=details["Id"],
            labels=config.get("Labels") or {},
            environment=tuple((name, value) for name, _, value in variables),
            triggers=tuple(config.get("OnBuild") or ()),
            has_volumes=bool(config.get("Volumes")),
            digests=tuple(details.get("RepoDigests") or ()),
            entrypoint=tuple(config.get("Entrypoint") or ()),
            command=tuple(config.get("Cmd") or ()),
            working_folder=config.get("WorkingDir") or "",
            tags=tuple(details.get("RepoTags") or ()),
            layers=tuple(details["RootFS"].get("Layers") or ()),
        )

    def all_images(self) -> list[Image]:
        """Without the steps of builds, which the engine removes along with their image."""
        with _as_setup_error("list the images"):
            return list(filter(None, map(self.find, self.engine.images(quiet=True))))

    def images_of_containers(self) -> set[str]:
        with _as_setup_error("list the containers"):
            return {container["ImageID"] for container in self.engine.containers(all=True)}

    def remove(self, image: Image) -> bool:
        """False if the engine refuses, because a container or another image now uses it."""
        with _as_setup_error(f"remove the image {image.id}"):
            try:
                for name in image.tags or [image.id]:
                    self.engine.remove_image(name)
            except APIError as error:
                if error.status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                    raise
                return isinstance(error, NotFound)
        return True

    def get(self, name: str) -> Image:
        if image := self.find(name):
            return image
        raise SetupError(f"The image {name} was removed during the build. Run it again.")

    def ensure(
        self,
        tag: str,
        make: Callable[[], object],
        is_current: Callable[[Image], bool] = lambda _: True,
    ) -> Image:
        """Returns the tagged image. If it is missing or stale, one process runs `make` for it."""

        def ready() -> Image | None:
            image = None if self.refresh and tag not in self.built_tags else self.find(tag)
            return image if image and is_current(image) else None

        if image := ready():
            return image
        with self._lock(tag):
            if image := ready():  # another process built it while this one waited
                return image
            make()
            self.built_tags.add(tag)
            return self.get(tag)

    @contextmanager
    def _lock(self, tag: str) -> Iterator[None]:
        # Not in the state folder: runtimes with different ones share an engine.
        folder = platformdirs.user_cache_path("toolcell") / "builds"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / tag.replace("/", "-")).open("w")
        except OSError as error:
            raise SetupError(
                f"Cannot write to {folder}: {error.strerror}. Set XDG_CACHE_HOME."
            ) from error
        with lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    self.progress("Waiting for another build of the same image")
                    time.sleep(0.25)
            yield

    def registry_problem(self, name: str) -> str:
        """Why no registry offers the image, or "" if one does.

        It gives up early, since behind a firewall the engine hangs.
        """
        answer: Future[str] = Future()

        def ask() -> None:
            try:
                with credentials_for(name) as credentials, _as_setup_error(f"pull {name}"):
                    self.engine.inspect_distribution(name, credentials)  # type: ignore[no-untyped-call]
                answer.set_result("")
            except SetupError as error:
                answer.set_result(str(error))

        threading.Thread(target=ask, daemon=True).start()
        try:
            return answer.result(REGISTRY_SECONDS)
        except TimeoutError:
            return f"Cannot pull {name}: its registry did not answer within {REGISTRY_SECONDS} s."

    def find_or_pull_promptly(self, name: str) -> Image:
        """For an image that has a substitute, and so is not worth a long wait for its registry."""
        if not self.find(name) and (problem := self.registry_problem(name)):
            raise SetupError(problem)
        return self.find_or_pull(name)

    def find_or_pull(self, name: str) -> Image:
        """Returns the engine's copy of an image, pulling it if it is missing or being refreshed."""
        image = self.find(name)
        if image and not (self.refresh and self._was_pulled(name, image)):
            return image
        self.progress(f"Pulling {name}")
        with credentials_for(name) as credentials, _as_setup_error(f"pull {name}"):
            events = self.engine.pull(name, stream=True, auth_config=credentials, decode=True)
            self._follow(f"pull {name}", events)
        return self.get(name)

    def _was_pulled(self, name: str, image: Image) -> bool:
        """Whether the image came from a registry. A local build must not be replaced by a pull."""
        digests = [each for each in image.digests if _repository(each) == _repository(name)]
        # The containerd store gives a digest, the id, to local builds too. Only a registry knows.
        if any(not each.endswith(image.id) or not self.registry_problem(each) for each in digests):
            return True
        if digests:
            _log.warning("%s is kept as it is: no registry that answers has it.", name)
        return False

    def import_root(self, archive: Path, tag: str) -> None:
        repository, _, version = tag.partition(":")
        with _as_setup_error(f"import {tag}"):
            # The status is 200 even if the import then fails, and the body says so.
            reply = self.engine.import_image(str(archive), repository=repository, tag=version)
            self._follow(f"import {tag}", map(json.loads, filter(None, reply.splitlines())))

    def tag(self, image: Image, tag: str) -> None:
        repository, _, version = tag.partition(":")
        with _as_setup_error(f"tag {tag}"):
            self.engine.tag(image.id, repository, version)

    def push(self, tag: str, repository: str) -> str:
        """Pushes the image, and returns its name in the repository, by digest."""
        version = tag.removeprefix("toolcell/").replace(":", "-")
        with credentials_for(repository) as credentials, _as_setup_error(f"push to {repository}"):
            self.engine.tag(tag, repository, version)
            try:
                events = self.engine.push(
                    repository, version, stream=True, auth_config=credentials, decode=True
                )
                output = "\n".join(self._follow(f"push to {repository}", events))
            finally:
                self.engine.remove_image(f"{repository}:{version}")
        if found := re.search(r"digest: (sha256:\w+)", output):
            return f"{repository}@{found[1]}"
        raise SetupError(f"{repository} gave no digest for {version}.")

    def save(self, tags: Sequence[str], archive: Path) -> None:
        self.progress(f"Writing {archive}")
        # The docker package saves one image at a time, which would repeat the shared layers.
        url = f"{self.engine.base_url}/v{self.engine.api_version}/images/get"
        with _as_setup_error("save the images"):
            response = self.engine.get(url, params={"names": tags}, stream=True)
            response.raise_for_status()
            try:
                with archive.open("wb") as file:
                    file.writelines(response.iter_content(MIB))
            except OSError as error:
                raise SetupError(f"Cannot write {archive}: {error}") from error

    def build(
        self,
        tag: str,
        instructions: str,
        context: Mapping[str, File] = {},
        *,
        labels: Mapping[str, str] = {},
        network: bool = False,
        host_network: bool = False,
        target: str | None = None,
    ) -> None:
        memory = self.config.build_memory_mib * MIB
        archive = pack({**context, "Dockerfile": File(instructions.encode())})
        with _as_setup_error("build the image"):
            events = self.engine.build(
                fileobj=io.BytesIO(archive),
                custom_context=True,
                tag=tag,
                target=target,
                labels=dict(labels),
                network_mode=("host" if host_network else None) if network else "none",
                container_limits={"memory": memory, "memswap": memory},
                nocache=self.refresh,
                forcerm=True,
                rm=True,
                decode=True,
                timeout=math.ceil(self.config.build_seconds),
                # The operator's proxy settings can hold a password.
                use_config_proxy=network,
            )
            # The engine stops a build when its connection closes.
            with closing(events):
                self._follow("build the image", events)

    def _follow(self, what: str, events: Iterator[dict[str, Any]]) -> Sequence[str]:
        """Reports each line as progress, and returns the last few."""
        deadline = time.monotonic() + self.config.build_seconds
        recent: deque[str] = deque(maxlen=15)
        for event in events:
            if error := _error_in(event):
                raise SetupError("\n  ".join([f"Cannot {what}: {error}", *recent]))
            if time.monotonic() > deadline:
                raise SetupError(f"Cannot {what} within [images] build_seconds.")
            text = event.get("stream") or event.get("status") or ""
            for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines():  # Docker colours stderr.
                if line.strip() and not line.startswith((" --->", "Removing intermediate")):
                    if line[:300] not in recent:
                        self.progress(line[:100])
                    recent.append(line[:300])
        return recent

    def run(self, image: Image, command: Sequence[str]) -> bytes | None:
        """Runs a command in a locked-down container. Returns its output, or None if it fails."""
        with _as_setup_error("look inside the image"):
            container = self.engine.create_container(
                image.id,
                entrypoint=list(command),
                user="65534:65534",
                working_dir="/",
                network_disabled=True,
                use_config_proxy=False,
                healthcheck={"Test": ["NONE"]},
                host_config=self.engine.create_host_config(
                    network_mode="none",
                    read_only=True,
                    cap_drop=["ALL"],
                    security_opt=["no-new-privileges"],
                    mem_limit=self.config.build_memory_mib * MIB,
                    pids_limit=32,
                    log_config=LogConfig(type="json-file", config={"max-size": "64k"}),
                ),
            )["Id"]
            try:
                try:
                    self.engine.start(container)
                except APIError as error:
                    if error.is_client_error():
                        return None
                    raise
                failed = self.engine.wait(container, timeout=PROBE_SECONDS)["StatusCode"]
                return None if failed else self.engine.logs(container, stderr=False)
            finally:
                self.engine.remove_container(container, force=True, v=True)
