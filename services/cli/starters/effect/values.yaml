# Values for hooklatch's Helm chart that run this effect beside the stock services.
effects:
  custom-effect:
    image:
      repository: custom-effect
      tag: "0.1.0"
    config:
      kind: external
      url: https://notes.example.com/notes
      rules:
        - name: paid
          source: billing
          types: [invoice.paid]
          once_per: body.data.object.id
          text: "Invoice {{ body.data.object.id }} was paid."
