const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("taskgraph").get("command");
  client = new LanguageClient("taskgraph", { command, args: ["lsp"] }, { documentSelector: ["taskgraph"] });
  return client.start();
};

exports.deactivate = () => client?.stop();
