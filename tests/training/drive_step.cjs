// Runs step.onnx on the batch and state in job.json, and prints the losses and the final state.
const fs = require("fs");
const ort = require("onnxruntime-web");

const mapValues = (object, f) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, f(v, k)]));
const tensor = ({ type, dims, data }) => new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);

async function main() {
  ort.env.wasm.numThreads = 1;
  const job = JSON.parse(fs.readFileSync("job.json", "utf8"));
  const session = await ort.InferenceSession.create(new Uint8Array(fs.readFileSync("step.onnx")));
  const batch = mapValues(job.batch, tensor);
  let state = mapValues(job.state, tensor);
  const losses = [];
  for (let step = 0; step < job.steps; step++) {
    const outputs = await session.run({ ...batch, ...state });
    losses.push(outputs.loss.data[0]);
    state = mapValues(state, (_, name) => outputs[`${name}.next`]);
  }
  console.log(JSON.stringify({ losses, state: mapValues(state, (value) => Array.from(value.data, Number)) }));
}

main();
