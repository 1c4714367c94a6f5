// This script streams one response for each model through the Node SDK's accumulators, and prints the results as JSON.
// Usage: node node_client.mjs SDK_DIRECTORY BASE_URL API MODEL...
import { createRequire } from "node:module";

const [sdkDirectory, baseURL, api, ...models] = process.argv.slice(2);
const OpenAI = createRequire(`${sdkDirectory}/`)("openai");
const client = new OpenAI({ baseURL, apiKey: "sk-client", maxRetries: 0 });

async function streamChatCompletion(model) {
  const stream = client.chat.completions.stream({ model, messages: [{ role: "user", content: "Go." }] });
  const completion = await stream.finalChatCompletion();
  const { content, tool_calls: toolCalls } = completion.choices[0].message;
  return { text: content ?? "", toolArguments: (toolCalls ?? []).map((call) => call.function.arguments) };
}

async function streamResponse(model) {
  const stream = client.responses.stream({ model, input: "Go." });
  let text = "";
  stream.on("response.output_text.delta", (event) => {
    text = event.snapshot;
  });
  const { output } = await stream.finalResponse();
  const toolCalls = output.filter((item) => item.type === "function_call");
  return { text, toolArguments: toolCalls.map((call) => call.arguments) };
}

const sendRequest = { chat: streamChatCompletion, responses: streamResponse }[api];
const results = models.map((model) => sendRequest(model).catch((error) => ({ error: error.message })));
console.log(JSON.stringify(await Promise.all(results)));
