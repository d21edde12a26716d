// Runs in a sandbox. Sends GRAPHQL_QUERY to GRAPHQL_URL with graphql-http's client, and prints the data.
// Only a 403 counts as a refusal: any other failure ends the script.
import { createClient } from "graphql-http";

const client = createClient({ url: process.env.GRAPHQL_URL });
try {
  const { data, errors } = await new Promise((next, error) => {
    client.subscribe({ query: process.env.GRAPHQL_QUERY }, { next, error, complete() {} });
  });
  if (errors) throw new Error(JSON.stringify(errors));
  console.log(JSON.stringify(data));
} catch (error) {
  if (error.response?.status !== 403) throw error;
  console.log("refused");
}
