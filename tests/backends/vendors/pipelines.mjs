// Runs jobs through transformers.js's pipeline(), in Node or in a browser.
// In Node: node pipelines.mjs LIBRARY FOLDER < jobs.json

export async function runJobs({ env, pipeline }, root, jobs) {
  Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: root });
  env.useBrowserCache = env.useFSCache = env.useWasmCache = false;
  const results = [];
  for (const { task, model, loading, inputs, options } of jobs) {
    try {
      const run = await pipeline(task, model, loading);
      const outputs = [];
      for (const input of inputs) {
        const output = await run(Array.isArray(input) ? Float32Array.from(input) : input, options);
        outputs.push(output.tolist?.()[0] ?? output.text ?? output[0].generated_text);
      }
      results.push(outputs);
      await run.dispose();
    } catch (error) {
      results.push(`${error.message ?? error}`);
    }
  }
  return results;
}

if (globalThis.process) {
  const [{ readFileSync }, [library, root]] = [await import("node:fs"), process.argv.slice(2)];
  const jobs = JSON.parse(readFileSync(0));
  console.log(JSON.stringify(await runJobs(await import(library), root, jobs)));
}
