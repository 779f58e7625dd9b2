// Reads and writes a table with airtable.js, and prints the result of each step as JSON.
// Usage: airtable_client.js URL KEY BASE TABLE
import Airtable from "airtable";

const [endpointUrl, secret, baseId, tableName] = process.argv.slice(2);
const openTable = (apiKey) => new Airtable({ apiKey, endpointUrl }).base(baseId)(tableName);
const table = openTable(secret);
const listMatchingFields = async (filterByFormula) =>
  (await table.select({ filterByFormula }).all()).map((record) => record.fields);
const listNewRecords = () => listMatchingFields("{name}='new ✓'");

const results = { pages: [] };
await table.select().eachPage((page, fetchNextPage) => {
  results.pages.push(page.length);
  fetchNextPage();
});
results.before = await listNewRecords();
const { id } = await table.create({ name: "new ✓" });
results.created = await listNewRecords();
await table.update(id, { note: "changed" });
results.updated = await listNewRecords();
// The formula is too long for a URL, so airtable.js sends it in a POST to `listRecords`.
results.long_formula = (await listMatchingFields(`OR({name}='row 7',{name}='${"x".repeat(17000)}')`)).length;
await table.destroy(id);
results.deleted = await listNewRecords();
results.wrong_key = await openTable("wrong")
  .select()
  .firstPage()
  .catch((error) => error.statusCode);
console.log(JSON.stringify(results));
