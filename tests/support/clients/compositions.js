// Deploys seeded random compositions twice: `native-N`, and `conducted-N`, which must use its code.
const composer = require("openwhisk-composer");
const connect = require("openwhisk-composer/client");

const [apihost, key, count] = process.argv.slice(2);

let state;
const below = (limit) => (state = (state * 48271) % 2147483647) % limit;
const choose = (...choices) => choices[below(choices.length)]();

const leaf = () =>
  choose(
    () => "double",
    () => "double",
    () => "odd-fails",
    () => "pair",
    () => "absent",
    () => composer.empty(),
    () => composer.literal({ n: below(9) }),
    () => composer.literal(below(2)),
    () => ({ n }) => ({ n: (n | 0) + 1 }),
    () => ({ n }) => n,
    () => () => undefined,
    () => () => ({ error: "inline", more: 1 }),
    () => () => JSON.parse("{"),
    () => async (params) => ({ n: Object.keys(params).length }),
    () => ({ n }) => void (x = (x | 0) + (n | 0)),
    () => () => ({ n: x }),
    () => composer.seq(({ n }) => ({ type: "action", name: "double", params: { n } }), composer.dynamic()),
  );

const test = () => choose(() => "is-even", () => ({ n }) => n > 4, () => () => x++ % 2, leaf);

function tree(depth) {
  const inner = () => tree(depth - 1);
  if (depth === 0 || below(5) === 0) return leaf();
  const counted = (loop) => composer.let({ left: below(3) }, loop(() => left-- > 0));
  return choose(
    () => composer.sequence(inner(), inner(), inner()),
    () => composer.if(test(), inner(), inner()),
    () => composer.if(test(), inner()),
    () => composer.if_nosave(test(), inner(), inner()),
    () => counted((again) => composer.while(again, inner())),
    () => counted((again) => composer.while_nosave(again, inner())),
    () => counted((again) => composer.dowhile(inner(), again)),
    () => composer.repeat(below(3), inner()),
    () => composer.retry(below(3), inner()),
    () => composer.try(inner(), inner()),
    () => composer.try(inner(), ({ error }) => ({ n: typeof error === "string" ? 1 : 2 })),
    () => composer.finally(inner(), inner()),
    () => composer.let({ x: below(9) }, inner(), inner()),
    () => composer.let({ x: 5 }, composer.mask(inner()), () => ({ n: x })),
    () => composer.retain(inner()),
    () => composer.retain_catch(inner()),
    () => composer.merge(inner()),
  );
}

async function main() {
  const { compositions } = connect({ apihost, api_key: key });
  for (let seed = 0; seed < count; seed++) {
    state = 1 + seed * 7919;
    const compiled = composer.let({ x: 1 }, tree(3), tree(2)).compile();
    const declined = [{ key: "native-workflow", value: false }];
    await compositions.deploy({ name: `native-${seed}`, ...compiled }, true);
    await compositions.deploy({ name: `conducted-${seed}`, ...compiled, annotations: declined }, true);
  }
}

main();
