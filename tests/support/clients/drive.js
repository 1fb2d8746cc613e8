// Drives a node with the npm `openwhisk` client. Arguments: the URL, the key and a zip's path.
'use strict'

const assert = require('node:assert/strict')
const fs = require('node:fs')
const { setTimeout: sleep } = require('node:timers/promises')
const openwhisk = require('openwhisk')

const [apihost, key, zipPath] = process.argv.slice(2)
const { actions, activations, namespaces } = openwhisk({ apihost, api_key: key })
const kind = 'python:default'
const resultOf = (name, params) => actions.invoke({ name, params, blocking: true, result: true })

async function manageActions () {
  const action = 'def main(a):\n    print("adding")\n    return {"n": a["n"] + a["by"]}'
  await actions.create({ name: 'add', kind, action, params: { by: 1 }, annotations: { a: 1 } })
  await assert.rejects(actions.create({ name: 'add', kind, action }), { statusCode: 409 })
  assert.deepEqual(await resultOf('add', { n: 1 }), { n: 2 })
  const updated = await actions.update({ name: 'add', params: { by: 10 }, limits: { timeout: 5000 } })
  assert.equal(updated.version, '0.0.2')
  assert.equal((await actions.get('/guest/add')).exec.code, action)

  await actions.create({ name: 'zipped', kind, action: fs.readFileSync(zipPath) })
  await actions.create({ name: 'chain', sequence: ['/_/add', '/_/zipped'] })
  assert.deepEqual(await resultOf('chain', { n: 1 }), { n: 11 })
  assert.deepEqual((await actions.list({ limit: 2 })).map(({ name }) => name), ['chain', 'zipped'])
  assert.deepEqual(await actions.list({ count: true }), { actions: 3 })
}

async function readActivations () {
  const { activationId } = await actions.invoke({ name: 'add', params: { n: 5 } })
  let record
  for (let tries = 0; !record && tries < 200; tries++) {
    record = await activations.get(activationId).catch(() => sleep(50))
  }
  assert.deepEqual(record.response.result, { n: 15 })
  assert.match((await activations.logs(activationId)).logs[0], /^\S+Z stdout: adding$/)
  assert.deepEqual((await activations.result(activationId)).result, { n: 15 })
  assert.deepEqual(await activations.list({ name: 'add', limit: 1, docs: true }), [record])
}

async function meetErrors () {
  await assert.rejects(resultOf('add', {}), { statusCode: 502, message: /KeyError/ })
  await actions.delete('add')
  await assert.rejects(actions.get('add'), { statusCode: 404 })
  await assert.rejects(openwhisk({ apihost, api_key: 'a:b' }).actions.list(), { statusCode: 401 })
}

async function main () {
  assert.deepEqual(await namespaces.list(), ['guest'])
  await manageActions()
  await readActivations()
  assert.equal((await namespaces.get()).actions.length, 3)
  await meetErrors()
  console.log('done')
}

main()
