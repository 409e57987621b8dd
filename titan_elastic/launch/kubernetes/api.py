"""Calls the API server from inside a pod, as the pod's service account."""

import http.client
import json
import os
import ssl
from pathlib import Path
from typing import Any

from titan_elastic.config.errors import BadInput

Object = dict[str, Any]
"""A Kubernetes object, as its JSON."""

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 10.0


class Api:
    """The objects of this pod's namespace."""

    def __init__(self) -> None:
        try:
            self._address = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
            self._namespace = (_ACCOUNT / "namespace").read_text().strip()
            self._trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        except (KeyError, ValueError, OSError) as error:
            raise BadInput(f"The controller must run in a pod that has a service account's token: {error!r}") from None

    def call(self, method: str, path: str, body: Object | None = None) -> Object:
        """Makes one request. `path` is such as `pods/NAME`, and a PATCH merges. Raises OSError."""
        group = "apis/apps/v1" if path.startswith("statefulsets") else "api/v1"
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}",  # The kubelet renews it.
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        connection = http.client.HTTPSConnection(*self._address, timeout=_TIMEOUT_SECONDS, context=self._trust)
        try:
            connection.request(
                method, f"/{group}/namespaces/{self._namespace}/{path}", json.dumps(body) if body else None, headers
            )
            response = connection.getresponse()
            answer: Object = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise OSError(f"{method} {path}: {error!r}") from error
        finally:
            connection.close()
        if response.status >= http.client.BAD_REQUEST:
            raise OSError(f"{method} {path}: {response.status} {answer.get('message')}")
        return answer
