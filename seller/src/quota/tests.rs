use gpumart_protocol::{B256, Label};

use super::*;

fn read(text: &str) -> anyhow::Result<Quotas> {
    let mut file: BTreeMap<String, Vec<RuleEntry>> = toml::from_str(&format!("quota = [{text}]"))?;
    Ok(Quotas { rules: Rule::read_all(file.remove("quota").unwrap())?, uses: BTreeMap::new() })
}

fn request(who: &str, gpus: u32, time: (u64, u64), amount: &str) -> QuotaUse {
    let (member, team) = who.split_once('@').map_or((who, None), |(it, team)| (it, Some(team)));
    let tenant =
        Tenant { member: Label::lossy(member), team: team.map(Label::lossy), priority: None };
    let customer = Customer { tenant: Some(tenant), payer: Some(Address::repeat_byte(0xab)) };
    QuotaUse { customer, gpus, time, spent: (0, amount.parse().unwrap()) }
}

fn lease(number: usize) -> LeaseId {
    LeaseId::of_channel(B256::repeat_byte(number as u8))
}

fn admit(quotas: &mut Quotas, new: QuotaUse) -> bool {
    let fits = quotas.check(&new, 1, 0).is_ok();
    if fits {
        quotas.note(lease(quotas.uses.len()), new, 0);
    }
    fits
}

#[test]
fn a_member_is_held_to_its_own_rule_and_its_teams_and_a_star_is_for_each_other() {
    let text = "{team = ' Vision', gpus = 3}, {team = '*', gpus = '1'}, {buyer = 'ada', gpus = 2}";
    let quotas = &mut read(text).unwrap();
    for (who, gpus, fits) in [
        ("ada@vision", 3, false),
        ("ada@vision", 2, true),
        ("bo@vision", 2, false),
        ("bo@vision", 1, true),
        ("cy@speech", 1, true),
        ("di@speech", 1, false),
        ("ed@text", 1, true),
        ("vision", 1, true),
        ("vision", 1, false),
    ] {
        assert_eq!(admit(quotas, request(who, gpus, (0, 9), "0")), fits, "{who} asks for {gpus}");
    }
}

#[test]
fn reservations_count_only_while_they_last() {
    let quotas = &mut read("{buyer = '*', gpus = 2}").unwrap();
    let times = [(100, 200), (200, 300), (0, 300), (0, 101), (0, 100), (299, 400), (300, 400)];
    let fits = times.map(|time| admit(quotas, request("ada", 1, time, "0")));
    assert_eq!(fits, [true, true, true, false, true, false, true]);
}

#[test]
fn spending_is_summed_over_leases_and_begins_again_each_day() {
    let wallet = Address::repeat_byte(0xab);
    let quotas = &mut read(&format!("{{buyer = '{wallet}', spend_per_day = 1.5}}")).unwrap();
    let fits = ["1", "0.51", "0.4"].map(|it| admit(quotas, request("ada", 1, (0, 9), it)));
    assert_eq!(fits, [true, false, true]);
    let tenth = "0.1".parse().unwrap();
    assert!(quotas.check_more(lease(0), (0, tenth), 0).is_ok());
    quotas.spend(lease(0), tenth, 0);
    let more = |now| quotas.check_more(lease(1), (0, tenth), now).is_ok();
    assert_eq!([DAY_S - 1, DAY_S].map(more), [false, true]);
}

#[test]
fn a_lease_that_is_too_long_is_told_the_longest() {
    let text = "{team = 'vision', lease_length = '2h'}, {buyer = '*', lease_length = '9000s'}";
    let (mut quotas, new) = (read(text).unwrap(), request("ada@vision", 1, (0, 9), "0"));
    assert!(quotas.check(&new, 7200, 0).is_ok());
    assert_eq!(quotas.check(&new, 7201, 0).unwrap_err().most_seconds, Some(7200));
    quotas.note(lease(0), new, 0);
    let may_reach = |paid_s| quotas.check_more(lease(0), (paid_s, Usdc::ZERO), 0).is_ok();
    assert_eq!([7320, 7321].map(may_reach), [true, false]);
}

#[test]
fn a_fault_is_named() {
    for (text, why) in [
        ("{gpus = 1}", "one `team` or one `buyer`"),
        ("{team = 'a', gpus = -1}", "team a, `gpus` is a whole number"),
        ("{team = 'a', lease_length = 'long'}", "such as"),
        ("{team = 'a', lease_length = 12}", "with its unit"),
        ("{team = 'Computer Vision'}", "a name has letters"),
        ("{buyer = '0x12', gpus = 1}", "40 hex digits"),
        ("{team = 'a', gpus = 1}, {team = 'A', gpus = 2}", "team a has two quotas"),
        ("{team = 'a', gpu = 1}", "unknown field `gpu`"),
    ] {
        let error = read(text).unwrap_err().to_string();
        assert!(error.contains(why), "{text}: {error}");
    }
}
