// Runs in a sandbox. Streams a response with the OpenAI and Anthropic SDKs, which read their keys from the environment.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const request = { model: "m", max_tokens: 9, stream: true, messages: [{ role: "user", content: process.env.OPENAI_API_KEY }] };
for (const [stream, textOf] of [
  [await new OpenAI().chat.completions.create(request), (chunk) => chunk.choices[0].delta.content],
  [await new Anthropic().messages.create(request), (event) => event.delta?.text ?? ""],
]) {
  let text = "";
  for await (const part of stream) text += textOf(part);
  console.log(text);
}
