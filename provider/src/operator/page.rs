//! Serves the host's page on loopback. It reads the daemon's report, and can change nothing.

use std::{collections::BTreeSet, net::Ipv4Addr, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    extract::{Path, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use gpumart_net::{Home, clock, server};
use gpumart_protocol::Usdc;
use gpumart_seller::quota::DAY_S;
use minijinja::{Environment, Value};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::{ControlCommand, Report, overview::Day};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

/// A page about the provider that runs in a home.
pub struct HostPage {
    home: Home,
    /// The price of a kilowatt-hour.
    power_price: Option<Usdc>,
    /// Its path. Any user and any web page on this machine can reach the port, but not guess this.
    secret: String,
    templates: Environment<'static>,
}

impl HostPage {
    /// Returns the page's address, and the task that serves it. Port 0 is any free one.
    pub async fn open(
        home: Home,
        port: u16,
        power_price: Option<Usdc>,
    ) -> anyhow::Result<(String, impl Future<Output = ()>)> {
        ControlCommand::Report.send(&home).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        let mut templates = Environment::new();
        templates.add_template("host.html", include_str!("page/host.html"))?;
        templates.add_filter("time", |at: u64| minute(at));
        let secret = format!("{:032x}", rand::random::<u128>());
        let url = format!("http://{}/{secret}", listener.local_addr()?);
        let page = Arc::new(Self { home, power_price, secret, templates });
        let router = Router::new().route("/{secret}", get(show)).with_state(page);
        Ok((url, async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(server::serve_one(connection, router.clone()));
            }
        }))
    }

    fn day(&self, day: &Day) -> serde_json::Value {
        let power = day.kilowatt_hours.zip(self.power_price);
        let power = power.map(|(used, price)| price.micros() as f64 * used);
        let [earned, gas] = [day.earned, day.gas].map(|it| it.micros() as f64);
        let cents = |micros: f64| format!("{:.2}", (micros / 1e4).round() / 100.0 + 0.0);
        json!({
            "date": minute(day.number * DAY_S)[..10], "leases": day.leases,
            "earned": cents(earned), "gas": cents(gas), "power": power.map(cents),
            "energy": day.kilowatt_hours.map(|it| format!("{it:.2}")),
            "left": cents(earned - gas - power.unwrap_or(0.0)),
        })
    }

    fn fields(&self, mut report: Report) -> Option<serde_json::Value> {
        let overview = report.overview.take()?;
        let (market, missed) = overview.market.unzip();
        let models = BTreeSet::from_iter(report.cards.iter().map(|it| &it.gpu));
        let compared = models.into_iter().map(|gpu| {
            let own = report.prices.iter().filter(|it| it.gpu == *gpu);
            let market = market.iter().flatten().find(|it| it.gpu == *gpu);
            json!({ "gpu": gpu, "own": Vec::from_iter(own), "market": market })
        });
        Some(json!({
            "days": Vec::from_iter(overview.days.iter().map(|it| self.day(it))),
            "models": Vec::from_iter(compared), "missed": missed,
            "refused": Vec::from_iter(overview.refused), "floor": report.settings.floor(),
            "has_power_price": self.power_price.is_some(), "host": report,
        }))
    }

    async fn render(&self) -> Result<String, minijinja::Error> {
        let mut fields = match ControlCommand::Overview.send(&self.home).await {
            Ok(report) => self.fields(report).unwrap_or_default(),
            Err(error) => json!({ "error": format!("{error:#}") }),
        };
        fields["now"] = clock::now().into();
        self.templates
            .get_template("host.html")?
            .render(Value::from(minijinja::value::Serde(&fields)))
    }
}

/// Such as `2027-01-31 18:00`, in UTC.
fn minute(at: u64) -> String {
    clock::format_time(at)[..16].replace('T', " ")
}

async fn show(State(page): State<Arc<HostPage>>, Path(secret): Path<String>) -> Response {
    if !bool::from(secret.as_bytes().ct_eq(page.secret.as_bytes())) {
        return StatusCode::NOT_FOUND.into_response();
    }
    let headers = [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-store"),
    ];
    match page.render().await {
        Ok(html) => (headers, html).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
