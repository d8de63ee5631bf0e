"""The `[store]` section."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints, ValidationInfo, field_validator, model_validator

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.sections import ConfigPath, Section, beside_config
from toolcell_runtime.store.drivers import (
    POSTGRES_SCHEMES,
    SQLITE_SCHEME,
    Driver,
    Sqlite,
    driver_for,
)

DATABASE_FILE = "toolcell.db"
KEYS_FOLDER = "keys"
BLOBS_FOLDER = "blobs"

KeyId = Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{16}$", to_lower=True)]


class BucketConfig(Section):
    """An S3-compatible bucket for the contents of files. It needs `pip install 'toolcell[s3]'`.

    Credentials come from `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, or else from the AWS role
    of the pod or the host.
    """

    bucket: str = Field(pattern=r"^[A-Za-z0-9._-]{1,255}$")
    """The bucket's name. It must exist already."""
    prefix: str = Field(default="", pattern=r"^[A-Za-z0-9._/-]{0,255}$")
    """A folder in the bucket to keep everything under."""
    endpoint: str = Field(default="", pattern=r"^(https?://[A-Za-z0-9._:/\[\]-]+)?$")
    """The server's URL, such as `https://s3.example.com`. If empty, Amazon S3."""
    region: str = Field(default="", pattern=r"^[A-Za-z0-9_-]*$")
    """The bucket's region. If empty, `AWS_REGION`, or else `us-east-1`."""


class StoreConfig(Section):
    """Where the database and its keys are, and how long data is kept."""

    url: str = Field(default="", repr=False)
    """`sqlite:///PATH` or `postgresql://USER@HOST/DATABASE`. An absolute path makes four slashes.
    If empty, `toolcell.db` in the state folder. Keep SQLite on a local disk, since its locks do not
    work over a network file system."""
    url_file: ConfigPath | None = None
    """A file that holds the URL, to keep a password out of toolcell.toml. A relative SQLite path in
    it starts at that file's folder."""
    keys: ConfigPath | None = None
    """The folder of encryption and signing keys. If unset, `keys` beside the SQLite file. Required
    for PostgreSQL."""
    retired_body_keys: tuple[KeyId, ...] = ()
    """The ids of body keys that you removed from `body.keys` on purpose."""
    lease_seconds: float = Field(default=15, ge=1, le=3600)
    """A runtime that is silent for this long counts as dead, and another cleans up after it."""
    checkpoint_seconds: float = Field(default=60, ge=0.1, le=86_400)
    """The time between signed checkpoints of the ledger."""
    checkpoint_file: ConfigPath | None = None
    """A file to append each checkpoint to."""
    body_days: float | None = Field(default=None, gt=0, le=36_500)
    """How many days to keep calls' arguments, results, output and files. If unset, they stay
    until the call is archived or its end user is erased."""
    archive_days: float | None = Field(default=None, gt=0, le=36_500)
    """How many days to keep the ledger's entries before moving them to `archive_folder`. If unset,
    they stay until `toolcell audit archive` moves them."""
    archive_folder: ConfigPath | None = None
    """The folder for the archives that `archive_days` makes. It must outlive the runtime, and
    replicas should share it."""
    conversation_days: float | None = Field(default=None, gt=0, le=36_500)
    """How many days to keep a conversation after its last change. If unset, it stays until its
    owner deletes it or its end user is erased."""
    span_days: float = Field(default=30, gt=0, le=36_500)
    """How many days to keep spans."""
    usage_days: int = Field(default=400, ge=1, le=36_500)
    """How many days to keep the totals that `toolcell usage` shows."""
    max_spans: int = Field(default=200_000, ge=0, le=2**40)
    """The most spans to keep. A call and its phases count as one."""
    s3: BucketConfig | None = None
    """Where to keep the contents of files. If unset, in `blobs` beside the SQLite file, or in
    PostgreSQL."""

    @field_validator("url")
    @classmethod
    def _known_kind(cls, url: str, info: ValidationInfo) -> str:
        if url and not url.startswith((SQLITE_SCHEME, *POSTGRES_SCHEMES)):
            raise ValueError("must be sqlite:///PATH or postgresql://USER@HOST/DATABASE")
        return _anchored(url, beside_config(Path(), info))

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        if self.url and self.url_file:
            raise ValueError("set url or url_file, not both")
        return self

    @model_validator(mode="after")
    def _archives_have_a_folder(self) -> Self:
        if self.archive_days and not self.archive_folder:
            raise ValueError("archive_days needs archive_folder, the folder to keep archives in")
        return self

    def driver(self, home: Path) -> Driver:
        if not self.url_file:
            return driver_for(self.url) if self.url else Sqlite(home / DATABASE_FILE)
        try:
            url = self.url_file.read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"Cannot read store.url_file {self.url_file}: {error}.") from None
        return driver_for(_anchored(url, self.url_file.parent))

    def keys_folder(self, home: Path) -> Path:
        if self.keys:
            return self.keys
        if isinstance(driver := self.driver(home), Sqlite):
            return driver.path.parent / KEYS_FOLDER
        # Keys made in a replica's own state folder would go with it, and the bodies with them.
        raise SetupError(
            "A PostgreSQL store needs keys that outlive each runtime. Make them with `toolcell "
            'audit keygen FOLDER`, give every replica a copy, and add to [store]: keys = "FOLDER"'
        )


def _anchored(url: str, folder: Path) -> str:
    """A relative SQLite path is taken from `folder`, so that it is the same from anywhere."""
    if not url.startswith(SQLITE_SCHEME):
        return url
    return f"{SQLITE_SCHEME}{folder / Path(url.removeprefix(SQLITE_SCHEME)).expanduser()}"
