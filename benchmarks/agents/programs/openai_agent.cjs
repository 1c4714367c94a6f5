// Run an agent on the Chat Completions API with the tool runner of OpenAI's Node.js SDK.

const fs = require("node:fs");
const { OpenAI } = require("openai");

function read_file({ path }) {
  return fs.readFileSync(path, "utf8");
}

function write_file({ path, text }) {
  fs.writeFileSync(path, text);
  return "Wrote file.";
}

function buildToolDefinition(tool, ...names) {
  const properties = Object.fromEntries(names.map((name) => [name, { type: "string" }]));
  return { type: "function", function: { function: tool, parse: JSON.parse, parameters: { type: "object", properties } } };
}

const request = {
  model: process.env.MODEL,
  messages: [{ role: "user", content: process.argv[2] }],
  tools: [buildToolDefinition(read_file, "path"), buildToolDefinition(write_file, "path", "text")],
  stream: true,
};
new OpenAI().chat.completions.runTools(request, { maxChatCompletions: 50 }).finalContent().then(console.log);
