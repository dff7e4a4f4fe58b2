# Written by `trialweave federation compose`. Run it with: docker compose up
# The report is then ./rehearsal/results/report.html. To start afresh, delete ./rehearsal.
# TRIALWEAVE_USER is the UID:GID that reads the data and owns the results.

x-container: &container
  image: trialweave:local
  pull_policy: never
  user: ${TRIALWEAVE_USER:-1000:1000}
  init: true
  # Docker hands its own proxy to every container, and no proxy can reach the link.
  environment: { no_proxy: link, NO_PROXY: link }
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *container
  restart: on-failure
  depends_on:
    link: { condition: service_healthy }

services:
  # Makes each party's keys and approves the plan at every site. It has no network.
  setup:
    <<: *container
    build: "./."
    pull_policy: build
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    command: [trialweave, federation, rehearse, /plan/plan.toml, --local, /data, --out, /rehearsal,
      --address, "link:9443", --user, "${TRIALWEAVE_USER:-1000:1000}"]
    volumes:
      - ./rehearsal:/rehearsal
      - { type: bind, source: "./deploy/demo/plan.toml", target: "/plan/plan.toml", read_only: true }
      - { type: bind, source: "./deploy/demo/sites/clinic.csv", target: "/data/clinic.csv", read_only: true }
      - { type: bind, source: "./deploy/demo/sites/trial_a.csv", target: "/data/trial_a.csv", read_only: true }
      - { type: bind, source: "./deploy/demo/sites/trial_b.csv", target: "/data/trial_b.csv", read_only: true }
      - { type: bind, source: "./deploy/demo/sites/trial_c.csv", target: "/data/trial_c.csv", read_only: true }
      - { type: bind, source: "./deploy/demo/sites/trial_d.csv", target: "/data/trial_d.csv", read_only: true }

  link:
    <<: *container
    restart: on-failure
    command: [trialweave, federation, serve, /rehearsal/federation, --listen, "0.0.0.0:9443"]
    healthcheck:
      test: [CMD, trialweave, federation, health, /rehearsal/federation]
      interval: 15s
      start_period: 2m
    depends_on:
      setup: { condition: service_completed_successfully }
    volumes:
      - ./rehearsal/federation/link:/rehearsal/federation/link:ro
    networks: [coordinator, site-clinic, site-trial-a, site-trial-b, site-trial-c, site-trial-d]

  site-clinic:
    <<: *site
    command: [trialweave-site, serve, --site, /rehearsal/sites/site-clinic]
    healthcheck:
      test: [CMD, trialweave-site, status, --site, /rehearsal/sites/site-clinic]
      start_period: 2m
    volumes:
      - ./rehearsal/sites/site-clinic:/rehearsal/sites/site-clinic
      - { type: bind, source: "./deploy/demo/sites/clinic.csv", target: "/data/clinic.csv", read_only: true }
    networks: [site-clinic]

  site-trial-a:
    <<: *site
    command: [trialweave-site, serve, --site, /rehearsal/sites/site-trial-a]
    healthcheck:
      test: [CMD, trialweave-site, status, --site, /rehearsal/sites/site-trial-a]
      start_period: 2m
    volumes:
      - ./rehearsal/sites/site-trial-a:/rehearsal/sites/site-trial-a
      - { type: bind, source: "./deploy/demo/sites/trial_a.csv", target: "/data/trial_a.csv", read_only: true }
    networks: [site-trial-a]

  site-trial-b:
    <<: *site
    command: [trialweave-site, serve, --site, /rehearsal/sites/site-trial-b]
    healthcheck:
      test: [CMD, trialweave-site, status, --site, /rehearsal/sites/site-trial-b]
      start_period: 2m
    volumes:
      - ./rehearsal/sites/site-trial-b:/rehearsal/sites/site-trial-b
      - { type: bind, source: "./deploy/demo/sites/trial_b.csv", target: "/data/trial_b.csv", read_only: true }
    networks: [site-trial-b]

  site-trial-c:
    <<: *site
    command: [trialweave-site, serve, --site, /rehearsal/sites/site-trial-c]
    healthcheck:
      test: [CMD, trialweave-site, status, --site, /rehearsal/sites/site-trial-c]
      start_period: 2m
    volumes:
      - ./rehearsal/sites/site-trial-c:/rehearsal/sites/site-trial-c
      - { type: bind, source: "./deploy/demo/sites/trial_c.csv", target: "/data/trial_c.csv", read_only: true }
    networks: [site-trial-c]

  site-trial-d:
    <<: *site
    command: [trialweave-site, serve, --site, /rehearsal/sites/site-trial-d]
    healthcheck:
      test: [CMD, trialweave-site, status, --site, /rehearsal/sites/site-trial-d]
      start_period: 2m
    volumes:
      - ./rehearsal/sites/site-trial-d:/rehearsal/sites/site-trial-d
      - { type: bind, source: "./deploy/demo/sites/trial_d.csv", target: "/data/trial_d.csv", read_only: true }
    networks: [site-trial-d]

  coordinator:
    <<: *container
    command: [trialweave, run, /plan/plan.toml, --out, /rehearsal/results,
      --federation, /rehearsal/federation, --wait, "1800"]
    depends_on:
      link: { condition: service_healthy }
      site-clinic: { condition: service_started }
      site-trial-a: { condition: service_started }
      site-trial-b: { condition: service_started }
      site-trial-c: { condition: service_started }
      site-trial-d: { condition: service_started }
    volumes:
      - ./rehearsal/federation:/rehearsal/federation:ro
      - ./rehearsal/results:/rehearsal/results
      - { type: bind, source: "./deploy/demo/plan.toml", target: "/plan/plan.toml", read_only: true }
    networks: [coordinator]

# Each party shares a network with the link alone, and none leads outside.
networks:
  coordinator: { internal: true }
  site-clinic: { internal: true }
  site-trial-a: { internal: true }
  site-trial-b: { internal: true }
  site-trial-c: { internal: true }
  site-trial-d: { internal: true }
