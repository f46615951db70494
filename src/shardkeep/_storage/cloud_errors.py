"""The diagnosis of obstore's errors. obstore has few error types, so the status and code are read from the text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_STATUS = re.compile(r"status code: (\d{3})(?: ([A-Za-z ]+))?")
_CODE = re.compile(r"<Code>([\w.]{1,60})</Code>")
# A batch of deletes succeeds as a request, and fails by key: with a status at Azure, and a code at S3.
_FOR_KEY = re.compile(r"request failed for key .*\(code: (\w{1,60})\)\Z", re.DOTALL)
_STATUS_OF = {"NoSuchKey": 404, "AccessDenied": 403}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
# The codes that botocore retries for S3 and STS, and those of a server error or a passing conflict.
_BUSY = re.compile(
    r"\w*Throttl\w*|\w*(Limit|Throughput)Exceeded\w*|TooManyRequestsException|TransactionInProgressException|SlowDown"
    r"|RequestTimeout\w*|PriorRequestNotComplete|BadDigest|IDPCommunicationError"
    r"|Internal(Error|Failure)|ServiceUnavailable|ConditionalRequestConflict|OperationAborted"
)
# An exception from a credential provider. botocore and the AWS command put the code, or else the status, in its text.
_PROVIDER = re.compile(r"credential provider: (\w+):")
_PROVIDER_ANSWER = re.compile(r"(?:An error occurred \(|non 200 response )(\w{1,60})")
_PROVIDER_NETWORK = re.compile(r"Timeout|Connection")
# obstore's account of its own retries.
_RETRIED = re.compile(r" in ([\d.]+)(s|\ws), after (\d+) retries")
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AuthenticationFailed")
_METADATA = re.compile(r"/latest/api/token|/latest/meta-data|/computeMetadata/|/metadata/identity/")
_NETWORK = re.compile(r"error sending request|HTTP error|response body|timed out", re.IGNORECASE)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


@dataclass(frozen=True)
class Fault:
    """Why a request failed. `cause` never quotes a response, because responses echo keys and session tokens."""

    cause: str
    status: int = 0
    transient: bool = False


def retries_in(error: Exception) -> tuple[int, float]:
    """Return how often obstore repeated a request before it raised `error`, and for how many seconds."""
    match = _RETRIED.search(str(error))
    return (int(match[3]), float(match[1]) * (match[2] == "s")) if match else (0, 0.0)


def _is_busy(status: int, code: str) -> bool:
    return bool(_BUSY.fullmatch(code)) or status in (408, 429) or (status >= 500 and status != 501)


def _provider_fault(kind: str, headline: str) -> Fault | None:
    if match := _PROVIDER_ANSWER.search(headline):
        if _is_busy(int(match[1]) if match[1].isdecimal() else 0, match[1]):
            return Fault(f"the source of the credentials answered {match[1]}", transient=True)
    elif _PROVIDER_NETWORK.search(kind):
        return Fault(f"the source of the credentials did not answer ({kind})", transient=True)
    return None


def diagnose(error: Exception, scheme: str, bucket: str, secrets: Iterable[str], had_credentials: bool) -> Fault:
    text = str(error)
    headline = text.partition("\n\nDebug source")[0]
    if (match := _PROVIDER.search(headline)) and (fault := _provider_fault(match[1], headline)):
        return fault
    code = match[1] if (match := _CODE.search(text)) else ""
    status, phrase = (int(match[1]), match[2] or "") if (match := _STATUS.search(headline)) else (0, "")
    if match := _FOR_KEY.search(headline):
        status, code = (int(match[1]), "") if match[1].isdigit() else (_STATUS_OF.get(match[1], 0), match[1])
    busy = _is_busy(status, code)
    answer = f"{status} {code or phrase.strip()}".strip() if status else code
    settings = f"{_CREDENTIALS[scheme]}, or storage_options"
    if isinstance(error, NotImplementedError):  # obstore raises this for what its settings rule out.
        return Fault("the store does not support that", 501)
    if code in _NO_BUCKET:
        return Fault(f"the bucket {bucket!r} does not exist. Create it, or check its name and the endpoint")
    if _METADATA.search(headline):
        if busy or (had_credentials and not status):  # The service throttles a node's ranks if they ask at once.
            return Fault("the metadata service that gives the credentials is busy or does not answer", transient=True)
        return Fault(f"no credentials were found, and no metadata service gave any. Set {settings}")
    if code in _BAD_KEYS or status == 401:
        return Fault(f"the store refused the credentials ({answer}). Check {settings}", status)
    if code in ("PermanentRedirect", "AuthorizationHeaderMalformed") or "redirect without LOCATION" in headline:
        return Fault(f"the bucket {bucket!r} is in another region. Set AWS_REGION, or region in storage_options")
    if status == 403:
        return Fault(f"access was denied ({answer}). Check the credentials ({settings}) and what they permit", status)
    if answer:
        return Fault(f"the store answered {answer}", status, busy)
    if _NETWORK.search(headline):
        host = f" at {match[1]}" if (match := re.search(r"https?://([^/\s?@]+)[/\s?]", headline)) else ""
        if match := re.search(r"InvalidCertificate\(\s*(\w+)", text):
            return Fault(f"the certificate of the store{host} is not trusted ({match[1]})")
        if re.search(r"TimedOut|timed out", text):
            return Fault(f"the store{host} did not answer in time", transient=True)
        if re.search(r"ConnectError|kind: Connect\b", text):
            return Fault(f"the store{host} cannot be reached. Check the endpoint and the network", transient=True)
        return Fault(f"the connection to the store{host} was cut", transient=True)
    return Fault(redact(headline.partition("\n")[0].partition("<")[0], secrets)[:300].rstrip(". "))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, list(secrets)), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://)[^/\s]*@|(?<=\S)\?\S+", lambda match: match[1] or "", text)
