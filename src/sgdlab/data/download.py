"""Resumable downloads, which are verified before they are moved to their destination."""

import shutil
import sys
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import gdown
from requests import HTTPError, RequestException, Session
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import list_files, open_atomic, report_write_errors
from sgdlab.utils.locks import hold_lock

TIMEOUT_SECONDS = 20.0  # without receiving a byte
MAX_RETRIES = 3  # consecutive ones without progress
MAX_FILE_BYTES = 2**29  # three times the largest archive
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# Waits 0, 2, 4, 8 and 16 seconds, or as long as the Retry-After header specifies.
STATUS_RETRY = Retry(5, status_forcelist=TRANSIENT_STATUSES, backoff_factor=1, retry_after_max=120)


def _check_size(received_bytes: int, _total_bytes: int | None) -> None:
    if received_bytes > MAX_FILE_BYTES:
        raise ValueError(f"the response exceeds {MAX_FILE_BYTES:,} bytes")


def _probe_range_support(url: str, offset: int) -> bool:
    """Retry until the host has no transient error. Return whether it serves bytes from `offset`.

    gdown retries no HTTP status, and reports a 503 during a resume as a lack of range support.
    """
    headers = {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    with Session() as session:
        for prefix in ("http://", "https://"):
            session.mount(prefix, HTTPAdapter(max_retries=STATUS_RETRY))
        with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                response.raise_for_status()
            return response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")


def _download_with_retries(url: str, file: Path) -> None:
    """Download `url` to `file`, and resume after each failure as long as the file grows."""
    max_size = failure_count = 0
    while True:
        try:
            options = {"timeout": TIMEOUT_SECONDS, "retries": MAX_RETRIES, "progress": _check_size}
            gdown.download(url, str(file), resume=True, use_cookies=False, **options)  # type: ignore[arg-type]
            return
        except (gdown.DownloadError, HTTPError) as error:
            if isinstance(error, HTTPError) and not _is_transient(error):
                raise
            is_http_error = isinstance(error, HTTPError) or "byte range" in str(error)
            partial_files = list_files(file.parent)
            size = sum(partial_file.stat().st_size for partial_file in partial_files)
            failure_count = 0 if size > max_size else failure_count + 1
            max_size = max(max_size, size)
            # gdown has already retried every other failure MAX_RETRIES times.
            if failure_count > (MAX_RETRIES if is_http_error else 0):
                raise
            if is_http_error:
                print(f"Retrying {url}: {error}", file=sys.stderr)
                if not _probe_range_support(url, size):
                    for partial_file in partial_files:
                        partial_file.unlink()


def _is_transient(error: HTTPError) -> bool:
    return error.response is not None and error.response.status_code in TRANSIENT_STATUSES


def download_file(urls: list[str], target: Path, is_intact: Callable[[bytes], bool]) -> None:
    """Save at `target` the content of the first of `urls` that passes `is_intact`.

    An incomplete download is kept, and the next call resumes it.
    """
    partial_directory, failures = target.with_name(f"{target.name}.partial"), []
    # Queued experiments may download the same file concurrently.
    lock_file = target.with_name(f".{target.name}.lease")
    with report_write_errors(target), hold_lock(lock_file, f"the download of {target.name}"):
        for url in urls:
            if target.exists():
                break
            partial_directory.mkdir(exist_ok=True)
            try:
                _download_with_retries(url, file := partial_directory / target.name)
                if not is_intact(content := file.read_bytes()):
                    raise ValueError("the downloaded file has the wrong checksum")
            except (RequestException, gdown.DownloadError) as error:
                failures.append(f"  {url}: {str(error).splitlines()[0]}")
                continue
            except ValueError as error:
                failures.append(f"  {url}: {error}")
            else:
                with open_atomic(target) as output:  # gdown's file has mode 0600, ignoring umask
                    output.write(content)
            shutil.rmtree(partial_directory)
    if not target.exists():
        raise StudyError(
            "\n".join([f"cannot download {target.name}:", *failures])
            + "\nRun again to resume the download. Or download it manually and put it, packed "
            f"or unpacked, in {target.parent.absolute()}"
        )
