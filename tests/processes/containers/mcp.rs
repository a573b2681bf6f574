//! An agent's real work, through the official MCP client.

use super::*;
use crate::harness::usdc;

const SCRIPT: &str = "import os
steps = int(os.environ['STEPS'])
print('logged in with', os.environ['TOKEN'])
open('result.txt', 'w').write(str(stpes * 3))
";

#[test]
#[ignore = "needs an engine and the official MCP client: run scripts/python-tests"]
fn an_agent_mends_a_job_and_uses_a_box_a_sweep_and_a_service_within_its_folder_and_budget() {
    let (market, _host) = selling("");
    for (path, content) in
        [("project/train.py", SCRIPT), ("project/.env", "KEY=1"), ("private/diary", "dear diary")]
    {
        market.write(path, content);
    }
    std::os::unix::fs::symlink("../private", market.path("project/away")).unwrap();
    market
        .json("buyer", &format!("rent --slice 1g.6gb --name owners --image {}", image("busybox")));

    let ended = market.mcp_agent("mcp_containers.mjs", &image("tools")).json(0);
    let charged = usdc(&market.json("buyer", "costs --label mcp=agent")[0]["charged"]);
    assert_eq!(usdc(&ended["budget_left"]) + charged, 20_000_000);
    market.json("buyer", "down owners");
}
