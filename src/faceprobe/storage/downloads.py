"""Downloads files on first use, and verifies their published checksums."""

import gzip
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from faceprobe.errors import UserError, require

_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
)


@dataclass(frozen=True)
class Download:
    """A file to download on first use, such as a data set archive or model weights.

    Attributes:
        url: The URL to download it from.
        checksum: The expected checksum of the download, as `sha256:HEX` or `md5:HEX`.
        filename: The local file name under which it is saved.
    """

    url: str
    checksum: str
    filename: str

    def fetch(self, directory: Path) -> Path:
        """Download the file into `directory`, unless it is already there, and return its path."""
        target = directory / self.filename
        if target.is_file():
            return target
        import pooch

        pooch.get_logger().setLevel("WARNING")
        try:
            pooch.retrieve(self.url, self.checksum, self.filename, directory, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if type(error) is ValueError else type(error).__name__
            raise UserError(
                f"Could not download {self.url} ({cause}). Download the file manually and save it "
                f"as {target}."
            ) from error
        return target

    def unpack(self, directory: Path) -> None:
        """Download this zip or tar archive into `directory`, and extract it atomically.

        The content goes into a subdirectory that has the archive's name without its last suffix.
        Extraction is skipped if that subdirectory exists.
        """
        target = directory / Path(self.filename).stem
        archive = self.fetch(directory)
        with FileLock(directory / ".unpacking.lock"):
            if target.exists():
                return
            with tempfile.TemporaryDirectory(prefix=".", dir=directory) as temporary_directory:
                extracted = Path(temporary_directory) / "content"
                extracted.mkdir()
                try:
                    _extract_archive(archive, extracted)
                except _ARCHIVE_ERRORS as error:
                    raise UserError(
                        f"{archive} is damaged and cannot be extracted. Delete it and rerun the "
                        "command to download it again."
                    ) from error
                extracted.rename(target)


def _extract_archive(archive: Path, directory: Path) -> None:
    """Extract the regular files of a zip or tar `archive` into `directory`."""

    def require_safe_path(name: str) -> None:
        path = PureWindowsPath(name)  # It splits at both kinds of slash.
        require(
            not path.anchor and ".." not in path.parts,
            f"{archive} cannot be extracted: its member {name!r} has a path outside the archive.",
        )

    def filter_tar_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        require_safe_path(member.name)
        return tarfile.data_filter(member, destination) if member.isfile() else None

    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for name in zip_file.namelist():
                require_safe_path(name)
            zip_file.extractall(directory)
    else:
        with tarfile.open(archive) as tar_file:
            tar_file.extractall(directory, filter=filter_tar_member)
