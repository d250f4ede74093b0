"""A small client for vLLM's completions endpoint."""

import os
import time
from typing import Any

from editbuild.errors import InputError, first_line, import_extra

KEY_VARIABLE = "VLLM_API_KEY"
TOP_K = 20  # vLLM's default cap
ATTEMPTS = 4
_RETRIED = (408, 429, 500, 502, 503, 504)


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self._httpx = httpx = import_extra("httpx", "server")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header")
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL as error:
            raise InputError("--server is not a valid URL") from error
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("--server must start with http:// or https:// and name a host")
        self.name = f"{address.scheme}://{address.netloc.decode()}"  # without any password
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.client = httpx.Client(
            base_url=address, headers=headers, timeout=httpx.Timeout(timeout, connect=min(timeout, 10))
        )

    def _fail(self, cause: str) -> InputError:
        safe = cause.replace(self._key, "***") if self._key else cause
        return InputError(f"server {self.name}: {' '.join(safe.split())[:300]}")

    def _request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(ATTEMPTS):
            time.sleep(0.25 * (2**attempt - 1))
            try:
                response = self.client.request("POST" if body else "GET", path, json=body)
            except self._httpx.RequestError as error:
                cause = f"no answer after {ATTEMPTS} attempts ({type(error).__name__}: {first_line(error)})"
                continue
            if response.status_code in (401, 403):
                raise self._fail(f"HTTP {response.status_code}; put the server's API key in {KEY_VARIABLE}")
            cause = f"HTTP {response.status_code} from {path}: {response.text}"
            if response.is_success:
                try:
                    return response.json()
                except ValueError:
                    raise self._fail(f"{path} did not answer with JSON") from None
            if response.status_code not in _RETRIED:
                break
        raise self._fail(cause)

    def models(self) -> dict[str, int | None]:
        """Each served name, with its context length if the server gives one."""
        try:
            return {str(entry["id"]): entry.get("max_model_len") for entry in self._request("/v1/models")["data"]}
        except (KeyError, TypeError, AttributeError):
            raise self._fail("/v1/models did not answer as vLLM does") from None

    def next_token(self, model: str, tokens: list[int]) -> dict[str, float]:
        """The top log-probabilities after a prompt of token ids."""
        body = {"model": model, "prompt": tokens, "max_tokens": 1, "temperature": 0, "logprobs": TOP_K}
        answer = self._request("/v1/completions", body | {"return_tokens_as_token_ids": True})
        try:
            top = {token: float(value) for token, value in answer["choices"][0]["logprobs"]["top_logprobs"][0].items()}
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            top = {}
        if not top or not all(value <= 1e-3 for value in top.values()):
            raise self._fail("/v1/completions gave no top log-probabilities")
        return top
