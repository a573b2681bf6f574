//! Formats a receipt for the terminal.

use gpumart_protocol::{
    BilledTo, Evidence, MeanUtilization, Receipt, Signed, Tariff, Tenant, Terms, Units, Usdc,
    printable,
};

use super::{describe, fields};

pub(crate) fn show_receipt(receipt: &Signed<Receipt>) -> String {
    let simulated = if receipt.evidence == Evidence::Simulated { " (simulated)" } else { "" };
    let hardware = describe(receipt.count, &receipt.gpu, receipt.slice.as_ref());
    let mut ended = receipt.end_reason.to_string().replace('_', " ");
    ended.extend(receipt.exit_code.map(|code| format!(" with code {code}")));
    ended.extend(receipt.detail.as_deref().map(|detail| format!(": {}", printable(detail))));
    let Receipt { price_per_hour, count, min_charge, seconds, charged, .. } = **receipt;
    let why = match (Tariff { price_per_hour, count, min_charge }).charge(seconds) {
        _ if charged == min_charge && charged > Usdc::ZERO => " (the minimum charge)",
        due if charged < due && seconds > 0 => " (all that was signed)",
        _ => "",
    };
    let mut metered = format!("{seconds} s at {price_per_hour} USDC an hour");
    metered.extend(receipt.addition().map(|MeanUtilization(mean)| format!(", {mean}% busy")));
    let rows = [("hardware", hardware + simulated), ("ended", ended), ("metered", metered)];
    let is_showback = *receipt.scheme == *Terms::SHOWBACK;
    let money = match is_showback {
        true => vec![("counted", format!("{charged} USDC{why}"))],
        false => vec![
            ("deposited", format!("{} USDC", receipt.deposited)),
            ("charged", format!("{charged} USDC{why}")),
            ("refunded", format!("{} USDC", receipt.refunded)),
        ],
    };
    let tenant = receipt.addition().map(|BilledTo(Tenant { member, team, .. })| {
        ("member", team.map_or(member.to_string(), |team| format!("{member}, of team {team}")))
    });
    let units = receipt.addition().map(|units: Units| {
        let each = units.cost_of_each(charged).map(|cost| format!(", at {cost} USDC each"));
        ("finished", format!("{} {}{}", units.count, units.name, each.unwrap_or_default()))
    });
    let rows = fields(rows.into_iter().chain(money).chain(tenant).chain(units));
    let how = if is_showback { "for which no money moves" } else { "checked against the chain" };
    format!("Receipt for lease {}, {how}\n{rows}", receipt.lease)
}
