//! Headless Chromium. Set `SENDOFF_SCREENSHOTS` to a directory to keep a picture of each step.

use fantoccini::{Client, ClientBuilder, Locator, wd::WebDriverCompatibleCommand};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use sendoff_test_harness::wait_until;
use sendoff_test_support::Program;
use serde_json::{Value, json};
use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command},
};
use tempfile::TempDir;
use url::Url;

pub struct Browser {
    pub page: Client,
    _driver: Driver,
}

/// Leads a process group of its own, so that a failed test leaves no Chromium behind.
struct Driver {
    process: Child,
    directory: TempDir,
}

impl Drop for Driver {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.process), Signal::KILL).ok();
        self.process.wait().ok();
    }
}

impl Browser {
    pub async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let log = directory.path().join("log");
        let mut command = Command::new(Program::ChromeDriver.path());
        command.arg("--port=0").env("TMPDIR", directory.path()).stdout(File::create(&log).unwrap()).process_group(0);
        let driver = Driver { process: command.spawn().unwrap(), directory };
        let port = || {
            let text = fs::read_to_string(&log).ok()?;
            text.split_once("successfully on port ")?.1.split_once('.')?.0.parse::<u16>().ok()
        };
        wait_until("chromedriver listens", async || Ok(port().is_some())).await.unwrap();

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1200,960";
        let mut args: Vec<_> = flags.split(' ').map(String::from).collect();
        args.push(format!("--user-data-dir={}", driver.directory.path().join("profile").display()));
        args.extend(geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let options = json!({ "binary": Program::Chromium.path(), "args": args });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities([("goog:chromeOptions".to_owned(), options)].into_iter().collect());
        let page = builder.connect(&format!("http://127.0.0.1:{}", port().unwrap())).await.unwrap();
        Self { page, _driver: driver }
    }

    /// Waits for a page whose visible text holds `text`.
    pub async fn wait_for_text(&self, text: &str) {
        let visible = async || self.page.find(Locator::Css("main")).await?.text().await;
        wait_until(&format!("the page shows {text:?}"), async || Ok(visible().await.is_ok_and(|it| it.contains(text))))
            .await
            .unwrap();
    }

    /// Clicks the first link or button with this text. It tries again if the page refreshed in between.
    pub async fn click(&self, text: &str) {
        let path = format!("//*[self::a or self::button][normalize-space()='{text}']");
        let click = async || self.page.find(Locator::XPath(&path)).await?.click().await;
        wait_until(&format!("{text:?} can be clicked"), async || Ok(click().await.is_ok())).await.unwrap();
    }

    pub async fn fill_field(&self, field: &str, text: &str) {
        self.page.find(Locator::Css(&format!("[name={field}]"))).await.unwrap().send_keys(text).await.unwrap();
    }

    /// Emulates a phone's screen.
    pub async fn set_viewport(&self, width: u32, height: u32) {
        let params = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        let command = DevTools(json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }));
        self.page.issue_cmd(command).await.unwrap();
    }

    /// Asserts that the style sheet has loaded, and that nothing reaches past the viewport or scrolls sideways.
    pub async fn assert_no_horizontal_overflow(&self) {
        let script = "
            const width = document.documentElement.clientWidth;
            const scrolls = it => getComputedStyle(it).overflowX == 'auto' && it.scrollWidth > it.clientWidth;
            const overflows = it => it.getBoundingClientRect().right > width + 0.5 || scrolls(it);
            const elements = [...document.querySelectorAll('body *:not(thead *)')];
            return {
                display: getComputedStyle(document.querySelector('main')).display,
                excess: document.documentElement.scrollWidth - width,
                elements: elements.filter(overflows).map(it => it.outerHTML.slice(0, 80)),
            };";
        let actual = self.page.execute(script, Vec::new()).await.unwrap();
        let url = self.page.current_url().await.unwrap();
        assert_eq!(actual, json!({ "display": "grid", "excess": 0, "elements": [] }), "{url}");
    }

    /// Selects the `light` or the `dark` scheme, and returns the page's background color.
    pub async fn set_color_scheme(&self, scheme: &str) -> String {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.page
            .issue_cmd(DevTools(json!({ "cmd": "Emulation.setEmulatedMedia", "params": features })))
            .await
            .unwrap();
        let colour = self.page.execute("return getComputedStyle(document.body).backgroundColor", Vec::new()).await;
        colour.unwrap().to_string()
    }

    pub async fn save_screenshot(&self, name: &str) {
        if let Some(directory) = env::var_os("SENDOFF_SCREENSHOTS") {
            fs::write(Path::new(&directory).join(format!("{name}.png")), self.page.screenshot().await.unwrap())
                .unwrap();
        }
    }
}

#[derive(Debug)]
struct DevTools(Value);

impl WebDriverCompatibleCommand for DevTools {
    fn endpoint(&self, driver: &Url, session: Option<&str>) -> Result<Url, url::ParseError> {
        driver.join(&format!("session/{}/goog/cdp/execute", session.unwrap_or_default()))
    }

    fn method_and_body(&self, _: &Url) -> (axum::http::Method, Option<String>) {
        (axum::http::Method::POST, Some(self.0.to_string()))
    }
}
