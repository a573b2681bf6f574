//! The country that a cloud's region or zone is in.

pub(crate) const UNKNOWN: &str =
    "no country is known for it; pass --country, which takes its place";

/// Each country's regions. Hyphens matter: `eu-west-1` is in Ireland, and `eu-west1` in France. A
/// name that ends in `*` is a prefix.
const REGIONS: [(&str, &str); 38] = [
    ("AE", "me-central-1 me-dubai-1 me-abudhabi-1 uae*"),
    ("AT", "austria*"),
    ("AU", "ap-southeast-2 ap-southeast-4 ap-sydney-1 ap-melbourne-1 australia*"),
    ("BE", "europe-west1"),
    ("BH", "me-south-1"),
    ("BR", "sa-east-1 sa-saopaulo-1 sa-vinhedo-1 southamerica-east1 brazil*"),
    ("CA", "ca-* northamerica-northeast* canada*"),
    ("CH", "eu-central-2 eu-zurich-1 europe-west6 switzerland*"),
    ("CL", "sa-santiago-1 southamerica-west1 chile*"),
    ("CN", "cn-*"),
    ("DE", "eu-central-1 eu-frankfurt-1 europe-central-1 europe-west3 europe-west10 germany*"),
    ("ES", "eu-south-2 eu-madrid-1 europe-southwest1 spain*"),
    ("FI", "eu-north1 europe-north1"),
    ("FR", "eu-west-3 eu-west1 eu-paris-1 eu-marseille-1 europe-west9 france*"),
    ("GB", "eu-west-2 europe-west2 uk-* uksouth ukwest"),
    ("HK", "ap-east-1 asia-east2 eastasia"),
    ("ID", "ap-southeast-3 asia-southeast2 indonesia*"),
    ("IE", "eu-west-1 northeurope"),
    ("IL", "il-* me-west1 me-west-1 israel*"),
    (
        "IN",
        "ap-south-1 ap-south-2 ap-mumbai-1 ap-hyderabad-1 asia-south1 asia-south2 asia-south-1 \
         centralindia southindia westindia",
    ),
    ("IS", "eu-north2"),
    ("IT", "eu-south-1 eu-milan-1 europe-south-1 europe-west8 europe-west12 italy*"),
    (
        "JP",
        "ap-northeast-1 ap-northeast-3 ap-tokyo-1 ap-osaka-1 asia-northeast1 asia-northeast2 \
         asia-northeast-* japan*",
    ),
    ("KR", "ap-northeast-2 ap-seoul-1 ap-chuncheon-1 asia-northeast3 korea*"),
    ("MX", "mx-* northamerica-south1 mexico*"),
    ("MY", "ap-southeast-5 malaysia*"),
    ("NL", "eu-amsterdam-1 europe-west4 westeurope"),
    ("NO", "norway*"),
    ("NZ", "ap-southeast-6 newzealand*"),
    ("PL", "europe-central2 poland*"),
    ("QA", "me-central1 qatar*"),
    ("SA", "me-central2 me-jeddah-1 me-riyadh-1"),
    ("SE", "eu-north-1 eu-stockholm-1 europe-north2 sweden*"),
    ("SG", "ap-southeast-1 ap-singapore-1 asia-southeast1 southeastasia"),
    ("TH", "ap-southeast-7 asia-southeast3"),
    ("TW", "ap-east-2 asia-east1"),
    ("US", "us-* eastus* westus* centralus northcentralus southcentralus westcentralus"),
    ("ZA", "af-south-1 af-johannesburg-1 africa-south1 southafrica*"),
];

pub(crate) fn country(place: &str) -> Option<[u8; 2]> {
    let place = place.trim().to_ascii_lowercase();
    // A zone is its region and a letter.
    let region = place.strip_suffix(|it: char| it.is_ascii_alphabetic()).unwrap_or(&place);
    let region = region.trim_end_matches('-');
    let is = |name: &str| {
        name.strip_suffix('*')
            .map_or(name == place || name == region, |start| place.starts_with(start))
    };
    let listed = REGIONS.iter().find(|(_, names)| names.split(' ').any(is)).map(|(code, _)| *code);
    // RunPod names a region by its country, and a zone as in `EU-RO-1`.
    let named = match Vec::from_iter(place.split('-'))[..] {
        [code] | ["eu" | "eur" | "ap" | "oc", code, _] => Some(code),
        _ => None,
    };
    let is_code = |it: &&str| *it != "eu" && it.bytes().all(|it| it.is_ascii_alphabetic());
    listed.or(named).filter(is_code)?.to_ascii_uppercase().as_bytes().try_into().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_region_or_a_zone_is_in_its_country() {
        for (place, code) in [
            ("eu-west-1", "IE"),
            ("eu-west-1b", "IE"),
            ("eu-west1", "FR"),
            ("europe-west1-b", "BE"),
            ("europe-west10", "DE"),
            ("WestUS2", "US"),
            ("US-DE-1", "US"),
            ("EU-RO-1", "RO"),
            ("cz", "CZ"),
        ] {
            assert_eq!(super::country(place).expect(place), code.as_bytes(), "{place}");
        }
        assert_eq!(["mars-1", "eu", "eu-west-9", ""].map(super::country), [None; 4]);
    }
}
