// Calls every public method of the JavaScript SDK. Run by test_clients_javascript.py, as
// `node story.mjs direct|proxied ORIGIN`, where ORIGIN answers /auth with what it was sent.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import * as sdk from "@alibaba-group/opensandbox";

import { unused, watch } from "./surface.mjs";

const [route, origin] = process.argv.slice(2);
const connectionConfig = { useServerProxy: route === "proxied" };
const Sandbox = watch("static Sandbox", sdk.Sandbox);
const manager = watch(
  "SandboxManager",
  watch("static SandboxManager", sdk.SandboxManager).create({ connectionConfig }),
);
const sandbox = watch(
  "Sandbox",
  await Sandbox.create({
    connectionConfig,
    image: "host",
    entrypoint: ["sh", "-c", "echo hello >page; exec python3 -m http.server 8000"],
    metadata: { story: "javascript" },
    networkPolicy: {},
  }),
);
const { id } = sandbox;
const commands = watch("ExecdCommands", sandbox.commands);
const service = watch("Sandboxes", sandbox.sandboxes);

try {
  for (const chapter of [ports, running, files, egress, lifecycle, snapshots, unimplemented]) {
    await chapter();
  }
} finally {
  await sandbox.kill();
}
assert.deepEqual(await found(manager.listSandboxInfos), []);
await sandbox.close();
await manager.close();
assert.deepEqual(unused("Sandbox", "SandboxManager"), { missed: [], undeclared: [] });
const clients = Object.keys(sdk).filter((name) => sdk[name]?.create);
assert.deepEqual(clients, ["Sandbox", "SandboxManager"]);
console.log("The end.");

async function ports() {
  const page = async ({ endpoint, headers }) =>
    (await fetch(`http://${endpoint}/page`, { headers })).text();
  const endpoint = await sandbox.getEndpoint(8000);
  assert.equal(endpoint.endpoint.includes("/proxy/"), route === "proxied");
  await sandbox.waitUntilReady({
    readyTimeoutSeconds: 30,
    pollingIntervalMillis: 50,
    healthCheck: async () => (await page(endpoint)) === "hello\n",
  });
  assert.equal(await sandbox.getEndpointUrl(8000), `http://${endpoint.endpoint}`);

  const expires = Math.floor(Date.now() / 1000) + 60;
  service.invalidateEndpointCache(id);
  for (const other of [
    await service.getSandboxEndpoint(id, 8000),
    await service.getSignedEndpoint(id, 8000, expires),
    await sandbox.getSignedEndpoint(8000, expires),
  ]) {
    assert.equal(await page(other), "hello\n");
  }
}

async function running() {
  const failed = await commands.run("echo $A; echo two; exit 3", { envs: { A: "one" } });
  assert.deepEqual([lines(failed), failed.exitCode], [["one", "two"], 3]);
  const types = (await gather(commands.runStream("echo hi"))).map(({ type }) => type);
  assert.deepEqual(
    types.filter((type) => type !== "ping"),
    ["init", "stdout", "execution_complete"],
  );

  const job = (await commands.run("echo begun; sleep 600", { background: true })).id;
  const log = async () => (await commands.getBackgroundCommandLogs(job)).content;
  await eventually(async () => (await log()) === "begun\n");
  await commands.interrupt(job);
  await eventually(async () => (await commands.getCommandStatus(job)).exitCode === 143);

  const session = await commands.createSession({ workingDirectory: "/tmp" });
  await commands.runInSession(session, "kept=yes");
  assert.deepEqual(lines(await commands.runInSession(session, "echo $kept $PWD")), ["yes /tmp"]);
  await commands.deleteSession(session);
  await assert.rejects(commands.runInSession(session, "true"), { statusCode: 404 });

  assert.ok(await watch("ExecdHealth", sandbox.health).ping());
  for (const source of [sandbox, watch("ExecdMetrics", sandbox.metrics)]) {
    assert.equal((await source.getMetrics()).memoryTotalMiB, 2048);
  }
}

async function files() {
  const files = watch("SandboxFiles", sandbox.files);
  const paths = (entries) => entries.map(({ path }) => path);
  const bytes = Uint8Array.of(0, 255);
  await files.createDirectories([{ path: "/tmp/d/empty" }]);
  await files.writeFiles([
    { path: "/tmp/d/a", data: "one two" },
    { path: "/tmp/d/b", data: bytes },
    { path: "/tmp/d/streamed", data: new Blob([bytes, bytes]).stream() },
  ]);
  assert.deepEqual(await files.readBytes("/tmp/d/b"), bytes);
  const chunks = await gather(files.readBytesStream("/tmp/d/streamed", { range: "bytes=1-" }));
  assert.deepEqual([...Buffer.concat(chunks)], [255, 0, 255]);

  const change = { path: "/tmp/d/a", oldContent: "o", newContent: "oo" };
  await files.replaceContents([change]);
  assert.equal((await files.replaceContentsDetailed([change]))[0].replacedCount, 4);
  await files.moveFiles([{ src: "/tmp/d/a", dest: "/tmp/d/c.txt" }]);
  assert.equal(await files.readFile("/tmp/d/c.txt"), "oooone twoooo");
  const texts = await files.search({ path: "/tmp/d", pattern: "*.txt" });
  assert.deepEqual(paths(texts), ["/tmp/d/c.txt"]);

  await files.setPermissions([{ path: "/tmp/d/b", mode: 600 }]);
  assert.equal((await files.getFileInfo(["/tmp/d/b"]))["/tmp/d/b"].mode, 600);
  await files.deleteFiles(["/tmp/d/b", "/tmp/d/streamed"]);
  await files.deleteDirectories(["/tmp/d/empty"]);
  assert.deepEqual(paths(await files.listDirectory({ path: "/tmp/d" })), ["/tmp/d/c.txt"]);
}

async function egress() {
  const vault = watch("CredentialVault", sandbox.credentialVault);
  const token = (value) => ({ name: "token", source: { value } });
  const sent = async () => lines(await commands.run(`curl -fsS -m 10 https://${origin}/auth`));
  assert.deepEqual(await sent(), []);
  await sandbox.patchEgressRules([{ action: "allow", target: origin }]);
  assert.equal((await sandbox.getEgressPolicy()).egress[0].target, origin);

  const auth = { type: "bearer", credential: "token" };
  const bindings = [{ name: "api", match: { hosts: [origin] }, auth }];
  await vault.create({ credentials: [token("the-first-one")], bindings });
  assert.deepEqual(await sent(), ["BEARER THE-FIRST-ONE."]);
  await vault.patch({ expectedRevision: 1, credentials: { replace: [token("the-next-one")] } });
  assert.deepEqual(await sent(), ["BEARER THE-NEXT-ONE."]);
  assert.equal((await vault.get()).revision, 2);
  assert.deepEqual(await vault.listCredentials(), [await vault.getCredential("token")]);
  assert.deepEqual(await vault.listBindings(), [await vault.getBinding("api")]);
  await vault.delete();
  assert.deepEqual(await sent(), ["."]);

  await sandbox.deleteEgressRules([origin]);
  assert.deepEqual(await sent(), []);
}

async function lifecycle() {
  const state = async () => (await sandbox.getInfo()).status.state;
  assert.deepEqual(await found(manager.listSandboxInfos), [id]);
  assert.deepEqual(await found(service.listSandboxes), [id]);
  await sandbox.patchMetadata({ a: "1", b: "2" });
  await manager.patchSandboxMetadata(id, { b: null });
  const { metadata } = await service.patchSandboxMetadata(id, { c: "3" });
  assert.deepEqual(metadata, { story: "javascript", a: "1", c: "3" });

  const { expiresAt } = await sandbox.renew(3600);
  await manager.renewSandbox(id, 7200);
  assert.ok((await manager.getSandboxInfo(id)).expiresAt > expiresAt);
  await service.renewSandboxExpiration(id, { expiresAt: expiresAt.toISOString() });
  assert.deepEqual((await service.getSandbox(id)).expiresAt, expiresAt);

  const again = { sandboxId: id, connectionConfig };
  for (const [pause, resume] of [
    [() => sandbox.pause(), async () => (await Sandbox.resume(again)).close()],
    [() => sandbox.pause(), () => sandbox.resume()],
    [() => manager.pauseSandbox(id), () => manager.resumeSandbox(id)],
    [() => service.pauseSandbox(id), () => service.resumeSandbox(id)],
  ]) {
    await pause();
    assert.equal(await state(), "Paused");
    await resume();
    assert.equal(await state(), "Running");
  }
  const connected = watch("Sandbox", await Sandbox.connect(again));
  assert.ok(await connected.isHealthy());
  await connected.close();
}

async function snapshots() {
  for (const [client, remove] of [
    [manager, manager.killSandbox],
    [service, service.deleteSandbox],
  ]) {
    const names = async () =>
      (await client.listSnapshots({ sandboxId: id })).items.map(({ name }) => name);
    const snapshotId = (await client.createSnapshot(id, { name: "kept" })).id;
    await eventually(async () => (await client.getSnapshot(snapshotId)).status.state === "Ready");
    assert.deepEqual(await names(), ["kept"]);

    const made = await service.createSandbox({ snapshotId, resourceLimits: {} });
    const copy = await Sandbox.connect({ sandboxId: made.id, connectionConfig });
    assert.equal(await copy.files.readFile("/workspace/page"), "hello\n");
    await remove(made.id);
    await assert.rejects(copy.getInfo(), { statusCode: 404 });
    await copy.close();
    await client.deleteSnapshot(snapshotId);
    assert.deepEqual(await names(), []);
  }
}

async function unimplemented() {
  const isolation = watch("IsolationService", sandbox.isolation);
  const request = { workspace: { path: "/tmp" } };
  for (const call of [
    () => isolation.create(request),
    () => isolation.attach("s"),
    () => isolation.capabilities(),
    () => isolation.list(),
    () => isolation.runOnce("true", "/tmp"),
    () => isolation.withSession(request, async () => {}),
  ]) {
    await assert.rejects(call, /501.*isolated sessions/s);
  }
}

function lines(execution) {
  return execution.logs.stdout.map(({ text }) => text.trimEnd());
}

async function found(list) {
  return (await list({ metadata: { story: "javascript" } })).items.map(({ id }) => id);
}

async function gather(stream) {
  const items = [];
  for await (const item of stream) items.push(item);
  return items;
}

async function eventually(condition) {
  const deadline = Date.now() + 15_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, "it did not happen in time");
    await sleep(50);
  }
}
