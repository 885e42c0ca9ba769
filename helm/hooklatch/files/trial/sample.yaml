# What a trial runs until it is given sources of its own.
sources:
  billing:
    provider: stripe
    mode: test
    secrets: [{env: WEBHOOK_SECRET}]
effects:
  access:
    config:
      kind: entitlement
      listen: 0.0.0.0:8082
      token: {env: ACCESS_TOKEN}
      sources: [billing]
      features: {price_pro: [pro]}
  contacts:
    config:
      kind: crm
      destination: postgres
      rules:
        - name: payer
          source: billing
          types: [invoice.paid]
          match: {stripe_id: body.data.object.customer}
          fields: {email: body.data.object.customer_email}
  mail:
    config:
      kind: email
      from: Shop <billing@example.com>
      rules:
        - name: receipt
          source: billing
          types: [invoice.paid]
          once_per: body.data.object.id
          to: "{{ body.data.object.customer_email }}"
          subject: Your receipt
          text: "We received {{ body.data.object.amount_paid | money(body.data.object.currency) }}."
