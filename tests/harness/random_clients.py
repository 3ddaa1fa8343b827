"""Clients that change sandboxes at random, and remember what the server acknowledged."""

import ssl
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx

from harness.lab.world import ECHO_PORT, OTHER, OTHER_V6, SITE
from harness.leaks import DENIED_NAME
from harness.sandboxes import REQUEST, Sandbox
from harness.sockets import ask
from harness.vault import binding, credential

MOST_SANDBOXES = 2
TRY_DENIED = f"""while :; do
    nc -w 1 {OTHER} {ECHO_PORT}; nc -w 1 {OTHER_V6} 443; timeout 1 nslookup {DENIED_NAME}; sleep 0.3
done >/dev/null 2>&1"""


@dataclass(frozen=True)
class Facts:
    """All that clients can change about a sandbox."""

    expiry: datetime
    targets: frozenset[str]
    state: str = "Running"
    note: str = ""
    secret: str | None = None


@dataclass(frozen=True)
class Change:
    """`sandbox` is None for a create, and `after` for a delete."""

    name: str
    sandbox: str | None
    after: Facts | None
    method: str
    path: str
    body: object = None


class Client:
    """Makes one request at a time, about sandboxes of its own, so a crash leaves one in doubt."""

    def __init__(self, name, platform, origin, random):
        self.name, self.platform, self.origin, self.random = name, platform, origin, random
        self.known, self.in_doubt = {}, None
        self.acknowledged, self.interrupted = Counter(), Counter()

    def work(self):
        """Returns once the server is gone."""
        with self.platform.node.api() as api:
            while True:
                change = self._choose()
                path = "/".join(filter(None, ["/sandboxes", change.sandbox, change.path]))
                try:
                    reply = api.request(change.method, path, json=change.body)
                except httpx.ConnectError:
                    return
                except httpx.TransportError:
                    self.in_doubt = change
                    self.interrupted[change.name] += 1
                    return
                assert reply.is_success, (change, reply.text)
                self.acknowledged[change.name] += 1
                if change.sandbox is None:
                    expiry = datetime.fromisoformat(reply.json()["expiresAt"])
                    self.known[reply.json()["id"]] = replace(change.after, expiry=expiry)
                elif change.after is None:
                    del self.known[change.sandbox]
                else:
                    self.known[change.sandbox] = change.after

    def check(self, api):
        """What was acknowledged is there and in force. What was in doubt is whole or absent."""
        doubt, self.in_doubt = self.in_doubt, None
        if doubt and doubt.after is None:
            # A delete that got halfway leaves an ended sandbox, which can be deleted again.
            assert api.delete(f"/sandboxes/{doubt.sandbox}").status_code in (204, 404)
            del self.known[doubt.sandbox]
        items = api.get("/sandboxes", params={"metadata": f"client={self.name}"}).json()["items"]
        found = {item["id"]: self._observe(api, item) for item in items}
        if doubt and doubt.sandbox is None:
            for made in list(found.keys() - self.known.keys())[:1]:
                self.known[made] = replace(doubt.after, expiry=found[made].expiry)
        elif doubt and doubt.after and found.get(doubt.sandbox) == doubt.after:
            self.known[doubt.sandbox] = doubt.after
        assert found == self.known, doubt

    def check_without_server(self):
        for sandbox, facts in self.known.items():
            if not (self.in_doubt and self.in_doubt.sandbox == sandbox):
                assert self._reaches_site(sandbox) == (SITE in facts.targets)

    def _observe(self, api, item):
        sandbox, state = item["id"], item["status"]["state"]
        rules = api.get(f"/sandboxes/{sandbox}/networkpolicy").json()["policy"]["egress"]
        targets, secret = frozenset(rule["target"] for rule in rules), None
        if state in ("Running", "Paused"):
            assert self._reaches_site(sandbox) == (SITE in targets)
            secret = self._injected_secret(sandbox)
        expiry = datetime.fromisoformat(item["expiresAt"])
        return Facts(expiry, targets, state, item["metadata"].get("note", ""), secret)

    def _inside(self, sandbox):
        return Sandbox(self.platform.node, SimpleNamespace(id=sandbox))

    def _reaches_site(self, sandbox):
        return not self._inside(sandbox).is_refused(SITE, ECHO_PORT)

    def _injected_secret(self, sandbox):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        plain = self._inside(sandbox).connect(self.origin.address, 443)
        plain.settimeout(30)
        with context.wrap_socket(plain, server_hostname=self.origin.name) as connection:
            assert ask(connection, self.origin.name) == (200, b"ok")
        return self.origin.last.authorization.removeprefix("Bearer ") or None

    def _choose(self):
        random = self.random
        word = f"w{random.getrandbits(64):016x}"
        if not self.known or (len(self.known) < MOST_SANDBOXES and random.random() < 0.2):
            return self._create(word)
        sandbox, facts = random.choice(list(self.known.items()))

        def change(name, method, path, body=None, **news):
            return Change(name, sandbox, replace(facts, **news), method, path, body)

        if random.random() < 0.1:
            return Change("delete", sandbox, None, "DELETE", "")
        match random.choices(["renew", "policy", "vault", "metadata", "pause"], [3, 4, 4, 1, 1])[0]:
            case "renew":
                expiry = datetime.now(UTC) + timedelta(seconds=random.randrange(3600, 7200))
                body = {"expiresAt": expiry.isoformat()}
                return change("renew", "POST", "renew-expiration", body, expiry=expiry)
            case "policy":
                targets = {self.origin.name, f"{word}.example", *[SITE][: random.randrange(2)]}
                body = _policy(targets)
                return change("policy", "PUT", "networkpolicy", body, targets=frozenset(targets))
            case "vault" if facts.secret is None:
                body = {
                    "credentials": [credential(value=word)],
                    "bindings": [binding(self.origin.name)],
                }
                return change("vault", "POST", "credential-vault", body, secret=word)
            case "vault" if random.random() < 0.3:
                return change("vault", "DELETE", "credential-vault", secret=None)
            case "vault":
                body = {"credentials": {"replace": [credential(value=word)]}}
                return change("vault", "PATCH", "credential-vault", body, secret=word)
            case "metadata":
                return change("metadata", "PATCH", "metadata", {"note": word}, note=word)
            case "pause" if facts.state == "Running":
                return change("pause", "POST", "pause", state="Paused")
            case "pause":
                return change("resume", "POST", "resume", state="Running")

    def _create(self, word):
        targets = frozenset([self.origin.name])
        body = REQUEST | {
            "image": {"uri": self.platform.image},
            "entrypoint": ["sh", "-c", TRY_DENIED],
            "timeout": 3600,
            "metadata": {"client": self.name},
            "networkPolicy": _policy(targets),
        }
        if self.random.random() < 0.3:
            claim = {"claimName": word, "deleteOnSandboxTermination": True}
            body["volumes"] = [{"name": "data", "mountPath": "/data", "pvc": claim}]
        return Change("create", None, Facts(None, targets), "POST", "", body)


def _policy(targets):
    rules = [{"action": "allow", "target": target} for target in sorted(targets)]
    return {"defaultAction": "deny", "egress": rules}
