openapi: 3.0.3
info: {title: Pets, version: "1"}
servers:
  - url: https://pets.example.com/v1
security:
  - key: []
paths:
  /pets:
    get:
      operationId: listPets
      summary: Lists the pets in the shop, the newest first.
      parameters:
        - name: tag
          in: query
          description: Only pets with all of these tags.
          schema: {type: array, items: {type: string}}
        - name: X-Shop
          in: header
          description: The branch to look in.
          schema: {type: string}
      responses:
        200:
          description: The pets.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Pet"}}
    post:
      operationId: createPet
      summary: Puts a new pet on sale.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Pet"}
      responses:
        201:
          description: The pet.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Pet"}
  /pets/{petId}/photo:
    parameters:
      - {name: petId, in: path, required: true, description: Which pet., schema: {type: string}}
    get:
      operationId: getPhoto
      summary: Downloads a pet's picture.
      responses:
        200: {description: The picture., content: {image/png: {}}}
    put:
      operationId: setPhoto
      summary: Replaces a pet's picture.
      requestBody:
        content:
          image/png: {}
      responses:
        204: {description: Done.}
    trace:
      operationId: tracePhoto
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Api-Key}
  schemas:
    Animal:
      type: object
      required: [id, name]
      properties:
        id: {type: integer, format: int64, readOnly: true}
        name: {type: string, minLength: 1, description: What it answers to.}
    Pet:
      allOf:
        - $ref: "#/components/schemas/Animal"
        - type: object
          properties:
            neutered: {type: string, enum: [yes, no]}
            ownerId: {type: integer, nullable: true}
            mother: {$ref: "#/components/schemas/Pet"}
            weight:
              oneOf: [{type: number}, {type: integer}, {type: string}]
