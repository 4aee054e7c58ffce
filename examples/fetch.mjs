// Send a Float32Array to gelu as base64, with Node 18 or later and no packages.
const url = process.env.OPSERVE_URL ?? "http://127.0.0.1:8000";

function encode(values, shape) {
  const bytes = Buffer.from(values.buffer, values.byteOffset, values.byteLength);
  return { dtype: "float32", shape, data: bytes.toString("base64") };
}

function decode({ data }) {
  // The copy matters: a small Buffer is a slice of a shared pool.
  return new Float32Array(new Uint8Array(Buffer.from(data, "base64")).buffer);
}

const x = Float32Array.of(-1, 0, 2);
const response = await fetch(`${url}/ops/gelu`, {
  method: "POST",
  headers: {
    "Content-Type": "application/json",
    Authorization: `Bearer ${process.env.OPSERVE_API_KEY ?? ""}`,
  },
  body: JSON.stringify({ inputs: { x: encode(x, [x.length]) }, attrs: { approximate: false } }),
});
const reply = await response.json();
if (!response.ok) throw new Error(`${reply.code}: ${reply.detail}`);
console.log([...decode(reply.outputs.out)]);
