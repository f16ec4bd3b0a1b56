"""Runs `iq-console serve` in front of upstreams, in another process, as an operator would."""

import httpx
import openai
from helpers import cli
from server_processes import Machine


class Front(Machine):
    """A server with a key for each tenant. `tenants` gives the flags of each `iq-console key`."""

    def __init__(self, folder, tenants, *flags, config="", env=None):
        self.config = folder / "config.toml"
        self.config.write_text(config)
        self.keys = {
            tenant: cli("key", tenant, "--config", self.config, *limits).out.strip()
            for tenant, limits in tenants.items()
        }
        super().__init__(folder / "state", serves=("--config", str(self.config), *map(str, flags)))
        self.url = f"http://127.0.0.1:{self.port}"
        self._env = env

    def __enter__(self):
        try:
            self.serve(env=self._env)
        except AssertionError:
            self.close()
            raise AssertionError(self.log.read_text()) from None
        return self

    def __exit__(self, *_):
        self.close()

    def http(self, tenant):
        headers = {"authorization": f"Bearer {self.keys[tenant]}"}
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=90)

    def openai(self, tenant):
        return openai_at(self.url, self.keys[tenant])

    def tokens_used(self, tenant):
        return self.http(tenant).get("/v1/me").json()["use"]["tokens_today"]

    def queue(self, tenant):
        return self.http(tenant).get("/v1/queue").json()

    def everything_written(self):
        """Returns the text of the log and of the recordings."""
        files = [self.log, *self.state_dir.rglob("*.jsonl")]
        return "".join(path.read_text() for path in files)


def openai_at(url, key):
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http_client)
