const fs = require("fs");

function stopAt(word) {
  fs.writeSync(1, word + "\n");
  fs.readSync(0, Buffer.alloc(1));
}

const sessions = new Map();
stopAt("ready");
for (let id = 0; id < 1e6; id++) sessions.set(id, id % 1000 ? { id, name: "session " + id } : Buffer.alloc(65536, 1));
stopAt("done");
