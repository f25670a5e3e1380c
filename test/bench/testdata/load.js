const crypto = require("crypto");
const zlib = require("zlib");

function handle(request) {
  const records = Array.from({ length: 500 }, (_, id) => ({ id, request, text: "word ".repeat(id % 50) }));
  const packed = zlib.gzipSync(Buffer.from(JSON.stringify(records)));
  JSON.parse(zlib.gunzipSync(packed).toString());
  return crypto.createHash("sha256").update(packed).digest("hex");
}

for (let request = 0; request < 600; request++) handle(request);
